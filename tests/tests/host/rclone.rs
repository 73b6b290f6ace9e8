//! A real rclone mount of a real WebDAV store, in a network namespace with no way out.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;

use anyhow::{Result, ensure};
use mountwatch_tests::action::Argument;
use mountwatch_tests::pattern::{commands, require_mention, with};
use mountwatch_tests::{Action, Actor, Fuse, Node, PodVolume, Scene, call, settings, wait};
use serde_json::{Value, json};

const ADDRESS: &str = "127.0.0.1:8080";
const MIB: usize = 1 << 20;

struct Bucket {
    site: PodVolume,
    store: i64,
    /// The store's own directory.
    objects: PathBuf,
}

impl Bucket {
    fn mount(node: &Node, options: &[&str]) -> Result<Bucket> {
        let (site, objects, host) =
            (PodVolume::create(node)?, node.directory("objects")?, node.actor("host")?);
        let listed = node.mkdir(objects.join("listed"))?;
        (0..300).try_for_each(|number| {
            fs::write(node.outside(listed.join(format!("object-{number:040}"))), "")
        })?;
        host.run(call::unshare(libc::CLONE_NEWNET).then(Action::run(&["ip", "link", "set", "lo", "up"])))?;
        let rclone =
            |words: &[&str]| host.run(Action::spawn(&[&["rclone", "--config=/dev/null"], words].concat()));

        let store = rclone(&["serve", "webdav", &objects.to_string_lossy(), "--addr", ADDRESS])?;
        node.wait_for_proc(store, "net/tcp", ":1F90 ")?;
        let (url, target) = (format!("--webdav-url=http://{ADDRESS}"), site.path.to_string_lossy());
        rclone(&[&["mount", ":webdav:", &target, &url], options].concat())?;
        wait::until("rclone has mounted", || Ok(node.mounted_minor(&site.path)?.is_some()))?;
        Fuse::abort_at_end(node, &site.path)?;
        Ok(Bucket { site, store, objects })
    }

    /// Has a neighbour list a directory, which rclone keeps in memory, five times in each timeout.
    fn keep_listing(&self, node: &Node) -> Result<()> {
        let neighbour = node.actor("neighbour")?;
        let directory = neighbour.run(call::open(&self.site.path.join("listed"), libc::O_DIRECTORY))?;
        let rewind = mountwatch_tests::syscall!(libc::SYS_lseek, directory, 0, libc::SEEK_SET);
        let listing = rewind.then(call::list(directory, Argument::Buffer(4096)).times(8));
        neighbour.run(listing.clone())?;
        neighbour.start(listing.every(settings::retry_pause()))
    }

    /// Opens an object, and gives the action that fills and closes it.
    fn upload(&self, writer: &Actor, name: &str, mebibytes: u64) -> Result<Action> {
        let file = writer
            .run(call::open(&self.site.path.join(name), libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC))?;
        Ok(call::write(file, MIB).times(mebibytes).then(call::close(file)))
    }

    fn stuck(&self) -> Value {
        json!({"cause": "server-unreachable", "severity": "critical", "culprit": {"pid": self.store}, "pods": [self.site.pod.json()]})
    }
}

#[test]
fn a_hung_store_is_blamed_and_a_neighbours_listings_are_no_progress() -> Result<()> {
    const SIZE: u64 = 30;
    let mut scene = Scene::start()?;
    let (node, bucket) = (&scene.node, Bucket::mount(&scene.node, &[])?);
    bucket.keep_listing(node)?;
    let writers = [node.actor("app")?, node.actor("app")?, node.actor("app")?];
    let uploads = writers.iter().map(|writer| bucket.upload(writer, &writer.pid.to_string(), SIZE));
    let uploads = uploads.collect::<Result<Vec<_>>>()?;

    node.init().run(call::kill(bucket.store, libc::SIGSTOP))?;
    writers.iter().zip(uploads).try_for_each(|(writer, upload)| writer.hang(upload, Fuse::WAIT))?;

    let incident = scene.diagnose("rclone", bucket.stuck())?;
    require_mention(commands(&incident)[0], format!("kill -CONT {}", bucket.store))?;

    scene.node.init().run(call::kill(bucket.store, libc::SIGCONT))?;
    for writer in &writers {
        writer.finish()?;
        let stored = fs::metadata(scene.node.outside(bucket.objects.join(writer.pid.to_string())))?;
        assert_eq!(stored.len(), SIZE * MIB as u64);
    }
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_slow_upload_beside_listings_is_progress() -> Result<()> {
    let node = Node::start()?;
    let agent = mountwatch_tests::Agent::run(&node)?;
    let bucket = Bucket::mount(
        &node,
        &["--vfs-cache-mode=writes", "--vfs-write-back=0", "--bwlimit=500k", &cache(&node)?],
    )?;
    let writer = node.actor("app")?;
    bucket.keep_listing(&node)?;

    writer.start(bucket.upload(&writer, "large", 30)?)?;

    agent.expect_incident(
        json!({"severity": "info", "progressing": true, "pods": [bucket.site.pod.json()]}),
    )?;
    agent.expect_quiet()?;
    let stored = fs::metadata(node.outside(bucket.objects.join("large")))?.len();
    ensure!((1..30 * MIB as u64).contains(&stored), "no upload is under way: {stored} bytes");
    agent.why(&node).saving_snapshot("healthy--rclone-upload")?.answer(0).map(drop)
}

fn cache(node: &Node) -> Result<String> {
    Ok(format!("--cache-dir={}", node.directory("cache")?.display()))
}

#[test]
fn a_daemon_that_keeps_reconnecting_to_a_hung_store_is_not_progressing() -> Result<()> {
    let node = Node::start()?;
    let agent = mountwatch_tests::Agent::run(&node)?;
    let patience = format!("--timeout={}ms", settings::timeout_ms() * 1.5);
    let options = [
        "--vfs-cache-mode=writes",
        "--vfs-write-back=0",
        "--low-level-retries=100",
        &patience,
        &cache(&node)?,
    ];
    let (bucket, writer) = (Bucket::mount(&node, &options)?, node.actor("app")?);
    let upload = bucket.upload(&writer, "large", 30)?;

    node.init().run(call::kill(bucket.store, libc::SIGSTOP))?;
    writer.start(upload)?;

    // The upload runs in the file's RELEASE, for which no thread waits.
    let incident = agent.expect_incident(with(bucket.stuck(), json!({"severity": "warning"})))?;
    agent.skip_seen();
    sleep(settings::timeout() * 8);
    let connections = node.read(format!("/proc/{}/net/tcp", bucket.store))?;
    ensure!(connections.lines().count() > 8, "rclone has not tried again: {connections}");
    agent.expect_none(json!({"id": incident["id"], "severity": "info"}))
}
