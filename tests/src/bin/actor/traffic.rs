//! Sends bytes to itself over a socket.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use mountwatch_tests::grpc::Transport;

/// Returns the nanoseconds that the writes and reads took, without the time to connect.
pub fn exchange(transport: Transport, bytes: &[u8], times: u32) -> io::Result<i64> {
    match transport {
        Transport::SocketPair => pass(UnixStream::pair()?, bytes, times),
        Transport::LoopbackTcp => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let sender = TcpStream::connect(listener.local_addr()?)?;
            sender.set_nodelay(true)?;
            pass((sender, listener.accept()?.0), bytes, times)
        }
    }
}

fn pass((mut sender, mut receiver): (impl Write, impl Read), bytes: &[u8], times: u32) -> io::Result<i64> {
    let (mut buffer, start) = (vec![0; bytes.len()], Instant::now());
    for _ in 0..times {
        sender.write_all(bytes)?;
        receiver.read_exact(&mut buffer)?;
    }
    Ok(start.elapsed().as_nanos() as i64)
}
