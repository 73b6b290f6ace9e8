//! Does what a test says. Each line of stdin is an action, and each line of stdout is an outcome.

mod dns;
mod fuse;
mod grpc;
mod init;
mod syscall;
mod tcp;
mod traffic;

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::IntoRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;

use mountwatch_tests::action::{Action, Outcome};

/// The stacks are small, so that thousands of threads fit in a guest.
const THREAD_STACK_BYTES: usize = 64 << 10;

fn main() -> anyhow::Result<()> {
    for line in io::stdin().lines() {
        let outcome: Outcome = perform(&serde_json::from_str(&line?)?)
            .map_err(|error| error.raw_os_error().unwrap_or(libc::EINVAL));
        // The write can fail if the test has gone, but PID 1 must live on to clean up.
        let _ = writeln!(io::stdout(), "{}", serde_json::to_string(&outcome)?);
    }
    // The test has dropped this actor, but may still need its descriptors and threads.
    loop {
        thread::park();
    }
}

fn perform(action: &Action) -> io::Result<i64> {
    match action {
        Action::Call(number, arguments) => return syscall::make(*number, arguments),
        Action::Sequence(steps) => return steps.iter().try_fold(0, |_, step| perform(step)),
        Action::Repeat(times, step) => {
            return Ok((0..*times).filter(|_| perform(step).is_ok()).count() as i64);
        }
        Action::Retry(pause, step) => {
            while perform(step).is_err() {
                thread::sleep(*pause);
            }
        }
        Action::Touch(address) => return Ok(syscall::touch(*address).into()),
        Action::Spawn(words) => return Ok(spawn(words)?.id().into()),
        Action::Run(words) => return run(words),
        Action::CountRequests(opcode) => return Ok(fuse::count_requests(*opcode)),
        Action::CountHandlers => return Ok(grpc::server::count_handlers()),
        Action::Exchange(transport, bytes, times) => return traffic::exchange(*transport, bytes, *times),
        Action::Connect(address) => return Ok(TcpStream::connect(address)?.into_raw_fd().into()),
        Action::ServeTcp(address, service) => tcp::serve(*address, service.clone())?,
        Action::ServeDns(address) => dns::serve(*address)?,
        Action::Threads(count, step) => start_threads(*count, step)?,
        Action::Sleep(duration) => thread::sleep(*duration),
        Action::GuardNode(lifetime) => init::guard(*lifetime)?,
        Action::Defer(step) => init::defer(step),
        Action::ServeFuse { descriptor, backing } => fuse::serve(*descriptor, backing)?,
        Action::React(opcode, reaction) => fuse::react(*opcode, reaction),
        Action::CallGrpc(call) => grpc::client::call(call)?,
        Action::ServeGrpc(socket) => grpc::server::serve(socket)?,
        Action::Handle(subject, handling) => grpc::server::handle(subject, handling),
        Action::SetStyle(style) => grpc::server::set_style(style),
    }
    Ok(0)
}

fn start_threads(count: usize, action: &Action) -> io::Result<()> {
    let action = Arc::new(action.clone());
    for _ in 0..count {
        let action = action.clone();
        thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(move || perform(&action))?;
    }
    Ok(())
}

fn spawn(words: &[OsString]) -> io::Result<Child> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    Command::new(program).args(arguments).stdin(Stdio::null()).stdout(io::stderr()).spawn()
}

fn run(words: &[OsString]) -> io::Result<i64> {
    let status = spawn(words)?.wait()?;
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()).into())
}
