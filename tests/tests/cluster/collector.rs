//! An OTLP backend that the agent on the node can reach.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use anyhow::Result;
use mountwatch_tests::otlp::Receiver;

/// This machine's end of the link to the guest.
const ADDRESS: &str = "192.0.2.1";

/// Gives the receiver, which listens only on loopback, and the endpoint that is relayed to it.
pub fn start() -> Result<(Receiver, String)> {
    let (receiver, listener) = (Receiver::start()?, TcpListener::bind((ADDRESS, 0))?);
    let endpoint = format!("http://{}", listener.local_addr()?);
    let inner = receiver.endpoint.trim_start_matches("http://").to_owned();
    thread::spawn(move || {
        for agent in listener.incoming().flatten() {
            relay(agent, &inner).unwrap_or_else(|error| eprintln!("the collector: {error:#}"));
        }
    });
    Ok((receiver, endpoint))
}

fn relay(agent: TcpStream, inner: &str) -> Result<()> {
    let receiver = TcpStream::connect(inner)?;
    for (mut from, mut to) in [(agent.try_clone()?, receiver.try_clone()?), (receiver, agent)] {
        thread::spawn(move || {
            io::copy(&mut from, &mut to).ok();
            to.shutdown(Shutdown::Write)
        });
    }
    Ok(())
}
