//! Implements a FUSE daemon that misbehaves on request. It speaks the raw protocol, because libraries hide
//! INIT and the reading of requests.

mod files;
mod wire;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use mountwatch_tests::{Opcode, Reaction};

use files::Files;
use wire::Request;

static SCRIPT: Mutex<Script> =
    Mutex::new(Script { reactions: BTreeMap::new(), counts: BTreeMap::new(), hanging: Vec::new() });

/// Holds the reactions that the test has set, the request counts, and the requests that hang.
struct Script {
    reactions: BTreeMap<u32, Reaction>,
    counts: BTreeMap<u32, i64>,
    hanging: Vec<(Arc<Connection>, Request)>,
}

struct Connection {
    device: File,
    files: Files,
}

pub fn serve(descriptor: i64, backing: &Path) -> io::Result<()> {
    // SAFETY: the test had this process open the descriptor for this purpose, and nothing else here owns it.
    let device = unsafe { File::from_raw_fd(descriptor as i32) };
    let connection = Arc::new(Connection { device, files: Files::new(backing) });
    thread::Builder::new().spawn(move || connection.read_requests()).map(drop)
}

pub fn react(opcode: Opcode, reaction: &Reaction) {
    let mut script = script();
    script.reactions.insert(opcode as u32, reaction.clone());
    let hanging = std::mem::take(&mut script.hanging);
    drop(script);
    for (connection, request) in hanging {
        connection.handle(request);
    }
}

pub fn count_requests(opcode: Option<Opcode>) -> i64 {
    let counts = &script().counts;
    opcode.map_or(counts.values().sum(), |opcode| counts.get(&(opcode as u32)).copied().unwrap_or(0))
}

fn script() -> MutexGuard<'static, Script> {
    SCRIPT.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Connection {
    fn read_requests(self: Arc<Self>) -> io::Result<()> {
        let mut buffer = vec![0; wire::MAX_REQUEST_BYTES];
        loop {
            let request = match (&self.device).read(&mut buffer) {
                Ok(length) => Request::parse(&buffer[..length])?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            *script().counts.entry(request.opcode).or_default() += 1;
            if request.wants_reply() {
                self.clone().handle(request);
            }
        }
    }

    fn handle(self: Arc<Self>, request: Request) {
        let mut script = script();
        let reaction = script.reactions.get(&request.opcode).cloned().unwrap_or(Reaction::Serve);
        if let Reaction::Hang = reaction {
            return script.hanging.push((self, request));
        }
        drop(script);
        match reaction {
            Reaction::Fail(errno) => self.reply(&request, Err(io::Error::from_raw_os_error(errno))),
            Reaction::Upload(duration) => {
                thread::spawn(move || self.answer_after(&request, self.upload(duration)));
            }
            Reaction::After(action) => self.answer_after(&request, crate::perform(&action).map(drop)),
            Reaction::Serve | Reaction::Hang => self.answer_after(&request, Ok(())),
        }
    }

    fn upload(&self, duration: Duration) -> io::Result<()> {
        let store = File::create(self.files.root().join("upload"))?;
        let started = Instant::now();
        while started.elapsed() < duration {
            store.write_all_at(&[0; 64 << 10], 0)?;
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    fn answer_after(&self, request: &Request, preparation: io::Result<()>) {
        self.reply(request, preparation.and_then(|()| self.files.answer(request)));
    }

    fn reply(&self, request: &Request, answer: io::Result<Vec<u8>>) {
        // The write fails if the caller or the connection has gone. The daemon can ignore that.
        let _ = (&self.device).write(&request.reply(answer));
    }
}
