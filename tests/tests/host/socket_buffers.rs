//! A daemon retries its upload to a server that hangs, and the server's kernel accepts megabytes each time.

use std::thread::sleep;

use anyhow::{Result, ensure};
use mountwatch_tests::action::Argument;
use mountwatch_tests::{Action, Agent, Fuse, Node, Opcode, PodVolume, Reaction, call, settings, syscall};
use serde_json::json;

const TRIES: u32 = 6;

/// Gives 127.0.0.1:9000 as a `struct sockaddr_in`.
fn address() -> Argument {
    let (family, port) = ((libc::AF_INET as u16).to_ne_bytes(), 9000_u16.to_be_bytes());
    Argument::Bytes([&family[..], &port, &[127, 0, 0, 1], &[0; 8]].concat())
}

#[test]
fn retries_that_only_fill_a_sockets_buffer_are_no_progress() -> Result<()> {
    let node = Node::start()?;
    let (agent, (site, fuse), app) = (Agent::run(&node)?, PodVolume::on_fuse(&node)?, node.actor("app")?);
    let (daemon, socket) = (&fuse.daemon, syscall!(libc::SYS_socket, libc::AF_INET, libc::SOCK_STREAM, 0));
    daemon.run(call::unshare(libc::CLONE_NEWNET).then(Action::run(&["ip", "link", "set", "lo", "up"])))?;
    // The listener never accepts, and the kernel completes each connection for it.
    let listener = daemon.run(socket.clone())?;
    daemon.run(syscall!(libc::SYS_bind, listener, address(), 16).then(syscall!(
        libc::SYS_listen,
        listener,
        64
    )))?;
    let file = app.run(call::open(&fuse.file(), libc::O_WRONLY))?;
    fuse.react(Opcode::Fsync, Reaction::Hang)?;
    app.hang(call::write(file, 4096).then(call::fsync(file)), Fuse::WAIT)?;
    let incident = agent.expect_incident(json!({"severity": "critical", "pods": [site.pod.json()]}))?;
    agent.skip_seen();

    for _ in 0..TRIES {
        let connection = daemon.run(socket.clone())?;
        let connect = syscall!(libc::SYS_connect, connection, address(), 16).then(syscall!(
            libc::SYS_fcntl,
            connection,
            libc::F_SETFL,
            libc::O_NONBLOCK
        ));
        let sent = daemon.run(connect.then(call::write(connection, 4 << 20)))?;
        ensure!(sent > 64 << 10, "the socket's buffers took only {sent} bytes");
        sleep(settings::timeout() * 3 / 2);
        daemon.run(call::close(connection))?;
    }

    agent.expect_none(json!({"id": incident["id"], "severity": "info"}))
}
