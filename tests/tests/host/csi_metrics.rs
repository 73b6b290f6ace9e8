//! Every CSI call is counted, also the routine calls that are not printed.

use anyhow::{Context, Result};
use mountwatch_tests::grpc::{Code, Handling};
use mountwatch_tests::{Driver, Node, wait};

use crate::served::Outputs;

#[test]
fn calls_are_counted_by_driver_method_and_code() -> Result<()> {
    let (node, outputs) = (Node::start()?, Outputs::new()?);
    let _agent = outputs.launch(&node).start()?;
    let (kubelet, driver) = (node.actor("kubelet")?, Driver::start(&node)?);
    let (good, bad) = (driver.site(&node)?, driver.site(&node)?);
    driver.handle(&bad.pod.uid, Handling::Fail(Code::NotFound, "no such volume".into()))?;

    kubelet.run(driver.publish(&good).action())?;
    kubelet.fail(driver.publish(&bad).action(), Code::NotFound.errno())?;
    assert_eq!(kubelet.run(driver.attempt(&driver.stats(&good)).times(3))?, 3);

    let (calls, durations) = ("mountwatch_csi_calls_total{", "mountwatch_csi_call_duration_seconds_count{");
    let of_driver = format!(r#"driver="{}""#, driver.name);
    for (name, method, code, count) in [
        (calls, "NodePublishVolume", r#"code="OK""#, 1.0),
        (calls, "NodePublishVolume", r#"code="NotFound""#, 1.0),
        (calls, "NodeGetCapabilities", r#"code="OK""#, 3.0),
        (calls, "NodeGetVolumeStats", r#"code="OK""#, 3.0),
        (durations, "NodePublishVolume", "", 2.0),
    ] {
        let series = [name, &of_driver, &format!(r#"method="{method}""#), code];
        wait::until(&format!("{series:?} is {count}"), || Ok(outputs.metric(&series)? == count))
            .with_context(|| outputs.page("/metrics").unwrap_or_default())?;
    }
    Ok(())
}
