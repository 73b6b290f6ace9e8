//! Serves calls as a CSI driver does: each on a thread that goes on when its caller has given up.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;

use mountwatch_tests::grpc::frames::{ACK, DATA, END_STREAM, HEADERS, PING, SETTINGS, WINDOW_UPDATE, frame};
use mountwatch_tests::grpc::{Code, Handling, Style};

use super::incoming::Incoming;

/// This sets the largest frame to 16 KiB.
const OWN_SETTINGS: [u8; 6] = [0, 5, 0, 0, 0x40, 0];

#[derive(Default)]
struct State {
    style: Style,
    /// The last entry whose text is in a request decides.
    handlings: Vec<(String, Handling)>,
    /// A request is its method and its message, as text.
    in_progress: BTreeSet<String>,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

pub fn serve(path: &Path) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    thread::Builder::new().spawn(move || {
        for socket in listener.incoming().flatten().map(Arc::new) {
            thread::spawn(move || {
                // Every connection ends with an error, at the latest when its caller closes it.
                let _ = converse(&socket);
                socket.shutdown(Shutdown::Both)
            });
        }
    })?;
    Ok(())
}

pub fn handle(subject: &str, handling: &Handling) {
    state().handlings.push((subject.to_owned(), handling.clone()));
    CHANGED.notify_all();
}

pub fn set_style(style: &Style) {
    state().style = style.clone();
}

pub fn count_handlers() -> i64 {
    state().in_progress.len() as i64
}

fn converse(socket: &Arc<UnixStream>) -> io::Result<()> {
    let style = state().style.clone();
    let (mut incoming, mut request) = (Incoming::new(socket, style.reading), String::new());
    send(socket, &frame(SETTINGS, 0, &OWN_SETTINGS))?;
    incoming.preface()?;
    loop {
        let next = incoming.frame()?;
        match next.kind {
            SETTINGS if next.flags & ACK == 0 => send(socket, &frame(SETTINGS, ACK, &[]))?,
            HEADERS => request = incoming.header(&next, ":path")?.unwrap_or_default(),
            DATA => request += &String::from_utf8_lossy(&next.payload),
            _ => {}
        }
        if next.kind == DATA && next.flags & END_STREAM != 0 {
            let window = frame(WINDOW_UPDATE, 0, &(next.payload.len() as u32).to_be_bytes());
            send(socket, &[window, frame(PING, 0, &[7; 8])].concat())?;
            let (socket, style, request) = (socket.clone(), style.clone(), request.clone());
            thread::Builder::new().spawn(move || {
                let (code, message) = answer(&request);
                send(&socket, &style.reply(code, &message))
            })?;
        }
    }
}

fn answer(request: &str) -> (Code, String) {
    let mut held = state();
    if !held.in_progress.insert(request.to_owned()) {
        return (Code::Aborted, "An operation with the given volume already exists".to_owned());
    }
    let hangs = |state: &mut State| matches!(state.handling_of(request), Handling::Hang);
    let handling =
        CHANGED.wait_while(held, hangs).unwrap_or_else(PoisonError::into_inner).handling_of(request);
    let status = match handling {
        Handling::Fail(code, message) => (code, message),
        Handling::Perform(work, message) if !matches!(crate::perform(&work), Ok(0)) => {
            (Code::Internal, message)
        }
        _ => (Code::Ok, String::new()),
    };
    state().in_progress.remove(request);
    status
}

impl State {
    fn handling_of(&self, request: &str) -> Handling {
        let chosen = self.handlings.iter().rfind(|(subject, _)| request.contains(subject));
        chosen.map_or(Handling::Succeed, |(_, handling)| handling.clone())
    }
}

fn send(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(bytes)
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
