//! Stands in for a daemon's back end, or for a proxy in front of it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use mountwatch_tests::action::Service;

pub fn serve(address: SocketAddr, service: Service) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let service = service.clone();
            thread::spawn(move || attend(&client, &service));
        }
    });
    Ok(())
}

fn attend(mut client: &TcpStream, service: &Service) -> io::Result<()> {
    match service {
        Service::Answer(reply) => {
            while client.read(&mut [0; 4096])? > 0 {
                client.write_all(reply.as_bytes())?;
            }
            Ok(())
        }
        Service::Relay(address) => {
            let server = TcpStream::connect(address)?;
            thread::scope(|scope| {
                scope.spawn(|| relay(client, &server));
                relay(&server, client)
            })
        }
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let copied = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Both).and(copied.map(drop))
}
