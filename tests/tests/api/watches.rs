//! How the agent renews its watch of pods, against a server that ends watches as a faulty proxy would.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::{NODE, isolate_network};
use mountwatch_tests::{Agent, Launch, Node, wait};
use serde_json::json;

/// The first line of each request so far.
#[derive(Clone, Default)]
struct Requests(Arc<Mutex<Vec<String>>>);

impl Requests {
    fn lists_and_watches(&self) -> (usize, usize) {
        let lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = |word| lines.iter().filter(|line| line.contains(word)).count();
        (count("/pods?") - count("watch=true"), count("watch=true"))
    }

    fn answer(&self, mut stream: TcpStream, watch_lasts: Duration) -> Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let request = head.into_iter().next().unwrap_or_default();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(request.clone());
        stream
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n")?;
        if request.contains("watch=true") {
            sleep(watch_lasts);
            return Ok(());
        }
        // This passes both for a Node and for a list of no pods.
        let object = json!({"metadata": {"uid": "1", "resourceVersion": "1"}, "spec": {}, "items": []});
        Ok(stream.write_all(object.to_string().as_bytes())?)
    }
}

fn start(watch_lasts: Duration) -> Result<(Node, Agent, Requests)> {
    isolate_network()?;
    let (node, listener, requests) = (Node::start()?, TcpListener::bind("127.0.0.1:0")?, Requests::default());
    let config = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
    });
    let kubeconfig = node.directory("api")?.join("kubeconfig");
    fs::write(node.outside(&kubeconfig), config.to_string())?;
    let seen = requests.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let seen = seen.clone();
            thread::spawn(move || seen.answer(stream, watch_lasts));
        }
    });
    let launch = Launch::new(&node, &["run", "--calls=off", "--node-name", NODE, "--kubeconfig"]);
    let agent = launch.argument(&kubeconfig).start()?;
    Ok((node, agent, requests))
}

#[test]
fn a_watch_that_ends_at_once_is_tried_again_slowly() -> Result<()> {
    let (_node, agent, requests) = start(Duration::ZERO)?;
    wait::until("it has tried again", || Ok(requests.lists_and_watches().1 >= 2))?;
    sleep(Duration::from_secs(2));
    let (lists, watches) = requests.lists_and_watches();
    // The pauses double from at least half a second, so the seventh try takes half a minute to come.
    ensure!(lists.max(watches) < 7, "{lists} lists and {watches} watches");
    let says_why = |event: &serde_json::Value| event.to_string().contains("ends each watch at once");
    agent.expect_where(json!({"degraded": [{"sense": "cluster"}]}), says_why).map(drop)
}

#[test]
fn a_watch_that_has_lasted_is_resumed_without_a_list() -> Result<()> {
    let (_node, _agent, requests) = start(Duration::from_secs(2))?;
    wait::until("it has resumed twice", || Ok(requests.lists_and_watches().1 >= 3))?;
    let (lists, _) = requests.lists_and_watches();
    ensure!(lists == 1, "{lists} lists");
    Ok(())
}
