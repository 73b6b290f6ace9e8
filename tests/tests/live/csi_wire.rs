//! Every call to a driver's Node service is decoded, however its bytes are laid out, or is counted as lost.

use anyhow::Result;
use mountwatch_tests::driver::{capability, entry, path_field};
use mountwatch_tests::grpc::{Call, Code, Coding, Flaw, Framing, Handling, Reading, Style, field};
use mountwatch_tests::pattern::require;
use mountwatch_tests::{Action, Driver, PodVolume, Volume, call, names, settings};
use serde_json::json;

use crate::csi_stage::{Parties, WITHOUT_FENTRY, require_no_fentry};

/// Builds a publish whose target comes after a context of this size, and before a secret of that size.
fn large_publish(driver: &Driver, site: &PodVolume, context_bytes: usize, secret_bytes: usize) -> Call {
    let fields = [
        field(1, &site.volume.handle),
        entry(2, "certificate", &"c".repeat(context_bytes)),
        path_field(4, &site.path),
        capability(5, "ro"),
        entry(7, "key", &"s".repeat(secret_bytes)),
    ];
    driver.call("NodePublishVolume", &fields)
}

#[test]
fn each_call_of_a_volumes_life_is_printed_with_its_paths() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, node, .. } = &parties;
    let site = parties.site()?;
    let (staging, id) = (site.volume.staging_point(node)?, field(1, &site.volume.handle));
    let (target_in, staging_in) = (|n| path_field(n, &site.path), |n| path_field(n, &staging));
    let (context, capacity) = (entry(2, "device", "/dev/xvdba"), field(3, [0x08, 0x80, 0x80, 0x40]));
    let calls = [
        (
            "NodeStageVolume",
            vec![id.clone(), context.clone(), staging_in(3), capability(4, "ro")],
            false,
            true,
        ),
        ("NodePublishVolume", vec![id.clone(), context, staging_in(3), target_in(4)], true, true),
        ("NodeExpandVolume", vec![id.clone(), target_in(2), capacity, staging_in(4)], true, true),
        ("NodeUnpublishVolume", vec![id.clone(), target_in(2)], true, false),
        ("NodeUnstageVolume", vec![id, staging_in(2)], false, true),
    ];

    for (method, fields, has_target, has_staging) in calls {
        parties.kubelet.run(driver.attempt(&driver.call(method, &fields)))?;

        let event = agent.expect(json!({"event": "csi_call", "method": method}))?;
        let owner =
            if has_target { json!({"pod": site.pod.json()}) } else { json!({"pods": [site.pod.json()]}) };
        require(&event, owner)?;
        let paths =
            json!({"target": has_target.then_some(&site.path), "staging": has_staging.then_some(&staging)});
        require(&event, paths)?;
        require(&event, json!({"code": "OK", "volume": {"handle": site.volume.handle}}))?;
        require(&event, json!({"driver": driver.name, "driver_pid": driver.pid, "socket": driver.socket}))?;
        assert!(event["duration_ms"].is_number() && event["trace_id"].is_string(), "{event}");
    }
    assert_eq!(agent.events(json!({"event": "csi_call"}))?.len(), 5, "{}", agent.transcript());
    agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn routine_calls_are_printed_only_when_they_fail_or_are_slow() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, .. } = &parties;
    let site = parties.site()?;
    let routine = [
        ("NodeGetCapabilities", driver.capabilities()),
        ("NodeGetInfo", driver.call("NodeGetInfo", &[])),
        ("NodeGetVolumeStats", driver.stats(&site)),
    ];

    routine.iter().try_for_each(|(_, call)| parties.call(call))?;
    parties.catch_up()?;

    for (method, call) in &routine {
        agent.expect_none(json!({"event": "csi_call", "method": method}))?;
        driver.handle(method, Handling::Fail(Code::NotFound, "no such thing".into()))?;
        kubelet.fail(call.action(), Code::NotFound.errno())?;
        let failed = json!({"event": "csi_call", "method": method, "code": "NotFound"});
        require(&agent.expect(failed)?, json!({"message": "no such thing", "driver": driver.name}))?;

        driver.handle(method, Handling::perform(Action::Sleep(settings::timeout() * 6 / 5)))?;
        parties.call(call)?;
        let slow = agent.expect(json!({"event": "csi_call", "method": method, "code": "OK"}))?;
        assert!(slow["duration_ms"].as_f64() >= Some(settings::timeout_ms()), "{slow}");
    }
    parties.expect_call(&site, json!({"method": "NodeGetVolumeStats"})).map(drop)
}

/// The kernel keeps a write of more than about 3.7 KiB partly or wholly in page fragments.
fn require_large_requests_decoded(parties: &Parties) -> Result<()> {
    const ACROSS_TWO_FRAMES: usize = (16 << 10) - 100;
    const ACROSS_TWO_WRITES: usize = (32 << 10) - 260;
    let contexts = [3000, 3500, 3700, 3900, 4200, 9000, ACROSS_TWO_FRAMES, 24_000, ACROSS_TWO_WRITES];
    let mut sites = Vec::new();
    for (context_bytes, secret_bytes) in contexts.map(|bytes| (bytes, 0)).into_iter().chain([(0, 40_000)]) {
        let site = parties.site()?;
        parties.call(&large_publish(&parties.driver, &site, context_bytes, secret_bytes))?;
        sites.push(site);
    }

    for site in &sites {
        parties.expect_call(site, json!({"method": "NodePublishVolume", "code": "OK"}))?;
    }
    parties.agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn smoke_a_target_is_found_behind_a_large_context() -> Result<()> {
    require_large_requests_decoded(&Parties::start()?)
}

#[test]
fn a_target_is_found_behind_a_large_context_without_fentry() -> Result<()> {
    let parties = Parties::launch(&WITHOUT_FENTRY)?;
    require_no_fentry(&parties.agent)?;
    require_large_requests_decoded(&parties)
}

#[test]
fn every_framing_of_a_reply_gives_its_code_and_message() -> Result<()> {
    const MESSAGE: &str = "mount failed: the pool «fast» is 100% full";
    let parties = Parties::start()?;
    let (mut succeeded, mut failed) = (Vec::new(), Vec::new());
    let codings = [Coding::Huffman, Coding::Plain];

    for (framing, coding) in Framing::ALL.into_iter().flat_map(|each| codings.map(|coding| (each, coding))) {
        let (good, bad) = (parties.site()?, parties.site()?);
        let publish = |site| Call { coding, ..parties.driver.publish(site) };
        parties.driver.set_style(Style { framing, coding, ..Style::default() })?;
        parties.driver.handle(&bad.pod.uid, Handling::Fail(Code::Internal, MESSAGE.into()))?;
        parties.call(&publish(&good))?;
        parties.kubelet.fail(publish(&bad).action(), Code::Internal.errno())?;
        succeeded.push(good);
        failed.push(bad);
    }

    for (good, bad) in succeeded.iter().zip(&failed) {
        parties.expect_call(good, json!({"code": "OK"}))?;
        parties.expect_call(bad, json!({"code": "Internal", "message": MESSAGE}))?;
    }
    parties.agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn either_end_may_peek_or_read_in_pieces() -> Result<()> {
    let parties = Parties::start()?;
    parties.driver.handle("NodePublishVolume", Handling::Fail(Code::NotFound, "no such volume".into()))?;
    let readings = [
        (Reading::Peeking, 9000),
        (Reading::Pieces(1), 0),
        (Reading::Pieces(7), 0),
        (Reading::Pieces(1000), 9000),
    ];

    for (reading, context_bytes) in readings {
        let site = parties.site()?;
        parties.driver.set_style(Style { reading, ..Style::default() })?;
        let call = Call { reading, ..large_publish(&parties.driver, &site, context_bytes, 0) };
        parties.kubelet.fail(call.action(), Code::NotFound.errno())?;

        parties.expect_call(&site, json!({"code": "NotFound", "message": "no such volume"}))?;
    }
    assert_eq!(parties.agent.events(json!({"event": "csi_call"}))?.len(), readings.len());
    parties.agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn a_call_without_an_answer_ends_when_either_end_leaves() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { driver, kubelet, .. } = &parties;
    let (given_up, cut_off) = (parties.site()?, parties.site()?);
    driver.handle("NodePublishVolume", Handling::Hang)?;

    let impatient = Call { timeout: settings::timeout() / 2, ..driver.publish(&given_up) };
    kubelet.fail(impatient.action(), Code::DeadlineExceeded.errno())?;
    parties.expect_call(&given_up, json!({"code": "DeadlineExceeded"}))?;

    kubelet.start(driver.publish(&cut_off).action())?;
    driver.wait_for_handlers(2)?;
    driver.kill()?;
    assert_eq!(kubelet.outcome()?, Err(Code::Unavailable.errno()));
    parties.expect_call(&cut_off, json!({"code": "Unavailable"})).map(drop)
}

#[test]
fn a_driver_is_named_by_its_registration_when_no_file_names_it() -> Result<()> {
    let Parties { agent, driver, kubelet, node } = &Parties::start()?;
    let (other, volume) = (Driver::start(node)?, Volume::random());
    let below = format!("pods/{}/volumes/kubernetes.io~csi/{}/mount", names::uuid(), volume.name);
    let fields = [field(1, &volume.handle), path_field(2, &node.kubelet_root.join(below))];

    for driver in [driver, &other] {
        kubelet.run(driver.call("NodeUnpublishVolume", &fields).action())?;

        let event = agent.expect(json!({"event": "csi_call", "driver_pid": driver.pid}))?;
        require(&event, json!({"driver": driver.name, "volume": {"handle": volume.handle}}))?;
    }
    Ok(())
}

#[test]
fn a_call_that_cannot_be_decoded_is_lost_and_raises_no_alarm() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, .. } = &parties;
    let flawed = |flaw| anyhow::Ok(Call { flaw: Some(flaw), ..driver.publish(&parties.site()?) }.action());
    let lost = json!({"event": "lost", "what": "csi-calls", "count": 1});

    kubelet.run(flawed(Flaw::Compressed)?)?;
    agent.expect(lost.clone())?;
    agent.expect_quiet()?;
    agent.skip_seen();

    // The driver cannot decode this call either, and hangs up.
    kubelet.fail(flawed(Flaw::BrokenHeaders)?, Code::Unavailable.errno())?;
    agent.expect(lost)?;
    agent.expect_quiet()?;
    parties.catch_up()
}

#[test]
fn nothing_is_seen_when_the_probe_is_off() -> Result<()> {
    let parties = Parties::launch(&["run", "--csi", "off"])?;
    let Parties { agent, driver, kubelet, .. } = &parties;
    agent.expect(json!({"event": "ready", "probes": {"csi": "off"}}))?;
    let site = parties.site()?;
    driver.handle("NodePublishVolume", Handling::perform(call::mount_tmpfs(&site.path)))?;
    driver.handle("NodeUnpublishVolume", Handling::Hang)?;

    parties.call(&driver.publish(&site))?;
    kubelet.start(driver.unpublish(&site).action())?;
    driver.wait_for_handlers(1)?;

    agent.expect_operation("mount", json!({"target": site.path}))?;
    agent.expect_quiet()?;
    agent.terminate()?;
    agent.expect_none(json!({"event": "csi_call"}))
}
