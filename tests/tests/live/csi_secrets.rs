//! No secret of a CSI call, and no byte of another socket, reaches the ring buffer. What does is redacted.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use mountwatch_tests::driver::{capability, entry, path_field};
use mountwatch_tests::grpc::{Call, Code, Coding, Framing, Handling, Reading, Style, Transport, field};
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::pattern::{forbid_mention, require_mention};
use mountwatch_tests::{Action, Launch, PodVolume, Ring, Volume, names, syscall, wait};
use serde_json::json;

use crate::csi_stage::{Parties, WITHOUT_FENTRY, keep_trying, require_no_fentry};

/// Makes values that must stay in the kernel, each with a mark of its own.
#[derive(Default)]
struct Canaries(Vec<(String, &'static str)>);

impl Canaries {
    /// The mark is repeated, so that it is whole in one part of a split value. The value looks like a path,
    /// which the probe passes on in other fields.
    fn place(&mut self, place: &'static str) -> String {
        let mark = format!("/Q{}", names::hex(6));
        self.0.push((mark.clone(), place));
        mark.repeat(3)
    }

    fn publish(&mut self, site: &PodVolume, filler_bytes: usize) -> [Vec<u8>; 6] {
        let context = self.place("publish_context");
        [
            field(1, &site.volume.handle),
            entry(2, &context, &context.repeat(1 + filler_bytes / context.len())),
            path_field(4, &site.path),
            capability(5, &self.place("mount flags")),
            entry(7, "key", &self.place("secrets")),
            entry(8, "tokens", &self.place("volume_context")),
        ]
    }

    fn require_unseen(&self, parties: &Parties, passed_on: &str) -> Result<()> {
        parties.catch_up()?;
        let rings = Ring::all_of(&parties.agent)?;
        let is_in_a_ring =
            |text| rings.iter().try_fold(false, |found, ring| anyhow::Ok(found | ring.contains(text)?));
        ensure!(is_in_a_ring(passed_on)?, "the search misses {passed_on}, which the probe passes on");
        let mut leaks: Vec<&str> = Vec::new();
        for (mark, place) in &self.0 {
            leaks.extend(is_in_a_ring(mark)?.then_some(*place));
        }
        ensure!(leaks.is_empty(), "these have left the kernel: {leaks:?}");
        Ok(())
    }
}

fn require_secret_fields_cut(parties: &Parties) -> Result<()> {
    let Parties { driver, node, .. } = parties;
    let (mut canaries, site) = (Canaries::default(), parties.site()?);
    let (id, staging) = (field(1, &site.volume.handle), site.volume.staging_point(node)?);
    let stage = [
        id.clone(),
        entry(2, "key", &canaries.place("a stage's publish_context")),
        path_field(3, &staging),
        capability(4, &canaries.place("a stage's mount flags")),
        entry(5, "key", &canaries.place("a stage's secrets")),
        entry(6, "tokens", &canaries.place("a stage's volume_context")),
    ];
    let expand = [
        id,
        path_field(2, &site.path),
        capability(5, &canaries.place("an expansion's mount flags")),
        entry(6, "key", &canaries.place("an expansion's secrets")),
    ];
    let health = [entry(1, "key", &canaries.place("the secrets of NodeGetStorageHealth"))];
    let mut calls = vec![
        driver.call("NodeStageVolume", &stage),
        driver.call("NodeExpandVolume", &expand),
        driver.call("NodeGetStorageHealth", &health),
    ];
    for filler_bytes in [0, 3700, 9000, 20_000, 40_000] {
        calls.push(driver.call("NodePublishVolume", &canaries.publish(&site, filler_bytes)));
    }
    let message = field(1, canaries.place("a reply's DATA"));

    let readings = [Reading::Buffered, Reading::Peeking, Reading::Pieces(61)];
    for (reading, framing) in
        readings.into_iter().zip([Framing::TrailersOnly, Framing::Padded, Framing::Continued])
    {
        driver.set_style(Style { reading, framing, message: message.clone(), ..Style::default() })?;
        calls.iter().try_for_each(|call| parties.call(&Call { reading, ..call.clone() }))?;
    }

    canaries.require_unseen(parties, &site.volume.handle)
}

#[test]
fn secret_fields_stay_in_the_kernel() -> Result<()> {
    require_secret_fields_cut(&Parties::start()?)
}

#[test]
fn secret_fields_stay_in_the_kernel_without_fentry() -> Result<()> {
    let parties = Parties::launch(&WITHOUT_FENTRY)?;
    require_no_fentry(&parties.agent)?;
    require_secret_fields_cut(&parties)
}

#[test]
fn a_request_is_cut_and_decoded_wherever_it_is_split() -> Result<()> {
    let parties = Parties::start()?;
    let (mut canaries, site) = (Canaries::default(), parties.site()?);
    let plain = Style { coding: Coding::Plain, ..Style::default() };
    parties.driver.set_style(Style { message: field(1, canaries.place("a reply's DATA")), ..plain })?;
    let whole = parties.driver.call("NodePublishVolume", &canaries.publish(&site, 0));
    let splits = whole.bytes().len();

    (0..splits).try_for_each(|split| parties.call(&Call { split: Some(split), ..whole.clone() }))?;

    canaries.require_unseen(&parties, &site.volume.handle)?;
    let decoded = json!({
        "event": "csi_call",
        "method": "NodePublishVolume",
        "code": "OK",
        "target": site.path,
        "volume": {"handle": site.volume.handle},
    });
    wait::until("every call is printed", || Ok(parties.agent.events(decoded.clone())?.len() == splits))?;
    parties.agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn other_sockets_and_services_are_not_copied() -> Result<()> {
    const NOBODY: u32 = 65534;
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, node } = &parties;
    let (mut canaries, site, runtime) = (Canaries::default(), parties.site()?, node.actor("containerd")?);
    // These fields would be passed on if they belonged to a call of the Node service.
    let mut lookalike = |socket: &Path, path: &str, place| {
        let canary = canaries.place(place);
        Call::new(socket, path, &[field(1, format!("id{canary}")), field(2, &canary), field(4, &canary)])
    };
    parties.call(&driver.publish(&site))?;

    for (directory, place) in
        [("plugins/runtime", "CRI below plugins"), ("plugins/csi-runtime", "CRI beside CSI")]
    {
        let socket = node.mkdir(node.kubelet_root.join(directory))?.join("cri.sock");
        runtime.run(Action::ServeGrpc(socket.clone()))?;
        parties.call(&lookalike(&socket, "/runtime.v1.ImageService/PullImage", place))?;
    }
    for coding in [Coding::Huffman, Coding::Plain] {
        let call = lookalike(&driver.socket, "/csi.v1.Controller/CreateVolume", "the Controller service");
        parties.call(&Call { coding, ..call })?;
    }
    let publish = "/csi.v1.Node/NodePublishVolume";
    let sidecar = node.actor("sidecar")?;
    fs::set_permissions(node.outside(&driver.socket), fs::Permissions::from_mode(0o666))?;
    sidecar.run(syscall!(libc::SYS_setuid, NOBODY))?;
    sidecar.run(lookalike(&driver.socket, publish, "a caller that is not root").action())?;
    for (transport, place) in [(Transport::SocketPair, "a socket pair"), (Transport::LoopbackTcp, "TCP")] {
        kubelet.run(Action::Exchange(transport, lookalike(&driver.socket, publish, place).bytes(), 1))?;
    }

    canaries.require_unseen(&parties, &site.volume.handle)?;
    assert_eq!(agent.events(json!({"event": "csi_call"}))?.len(), 2, "{}", agent.transcript());
    agent.expect_none(json!({"event": "lost"}))
}

#[test]
fn a_message_and_a_volume_id_are_redacted_and_the_reason_stays() -> Result<()> {
    const REASON: &str = "mount error(13): Permission denied";
    let (receiver, secret) = (Receiver::start()?, names::hex(20));
    let Parties { agent, driver, kubelet, node } = &Parties::around(|node| {
        let launch = Launch::new(node, &["run", "--show-traces"]).env("RUST_LOG", "trace");
        launch.env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint).start()
    })?;
    let handle = format!("smb://user:{secret}@files.example/share");
    let site = PodVolume::of(node, &Volume { handle: handle.clone(), ..driver.volume() })?;
    let message = format!(
        "volume({handle}) failed: exit status 32\nMounting command: mount\nMounting arguments: -t cifs \
         -o vers=3.0,password={secret} //files.example/share {}\nOutput: {REASON}",
        site.path.display()
    );
    driver.handle("NodePublishVolume", Handling::Fail(Code::Internal, message))?;

    keep_trying(kubelet, driver.attempt(&driver.publish(&site)), Code::Internal.errno())?;

    let event = agent.expect(json!({"event": "csi_call", "code": "Internal"}))?;
    require_mention(&event["message"], REASON)?;
    require_mention(&event["volume"]["handle"], "files.example/share")?;
    require_mention(&agent.expect_incident(json!({"pods": [site.pod.json()]}))?["summary"], REASON)?;
    let snapshot = node.directory("saved")?.join("snapshot.json");
    let why = agent.why(node).argument("--save-snapshot").argument(&snapshot).finish()?;
    for finished in [why, agent.why(node).text().finish()?, agent.terminate()?] {
        require_mention(&finished.stdout, REASON)?;
        forbid_mention(finished.stdout + &finished.stderr, &secret)?;
    }
    receiver.expect(json!({"name": "csi.v1.Node/NodePublishVolume", "failed": true}))?;
    forbid_mention(receiver.raw_text(), &secret)?;
    forbid_mention(node.read(&snapshot)?, &secret)?;
    for file in fs::read_dir(node.outside(&agent.state_dir))? {
        forbid_mention(fs::read(file?.path()).unwrap_or_default().escape_ascii(), &secret)?;
    }
    Ok(())
}
