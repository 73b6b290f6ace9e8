//! `top`: a live view on a terminal, and one table anywhere else.

use super::{options::Options, print, source::Watcher};
use crate::{
    export::json,
    model::Question,
    view::top::{self, Key, Sample, Sampler, Screen, Terminal},
};
use anyhow::{Context, Result};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::Signals,
};
use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    sync::mpsc::{self, SyncSender},
    thread,
    time::{Duration, Instant, SystemTime},
};

const INTERVAL: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce(&SyncSender<Event>) -> Result<()> + Send>;

enum Event {
    Sample(Box<Sample>),
    NoAnswer(anyhow::Error),
    Key(Key),
    Fatal(anyhow::Error),
}

pub fn run(options: Options) -> Result<ExitCode> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    if io::stdout().is_terminal() && io::stdin().is_terminal() && !is_dumb && !options.is_json {
        watch(options)?;
    } else {
        print_once(&options)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn sample(watcher: &Watcher, sampler: &mut Sampler) -> Result<Sample> {
    let question =
        Question { subject: None, with_activity: true, with_snapshot: true, ..Question::default() };
    let answer = watcher.ask(&question).map_err(|error| {
        // These errors would confuse: a socket timeout says "try again", and a dropped connection says "end of JSON".
        let is_silence = error.is::<io::Error>() || error.is::<serde_json::Error>();
        if is_silence { error.context("the agent does not answer") } else { error }
    })?;
    Ok(sampler.take(answer, SystemTime::now()))
}

fn print_once(options: &Options) -> Result<()> {
    let (watcher, mut sampler) = (Watcher::open(options)?, Sampler::default());
    sample(&watcher, &mut sampler)?;
    thread::sleep(INTERVAL);
    let sample = sample(&watcher, &mut sampler)?;
    print(&if options.is_json { json::line(&sample) } else { top::plain(&sample) })
}

/// Everything that can block runs on its own thread, and quitting waits for none of them.
fn watch(options: Options) -> Result<()> {
    let (sender, events) = mpsc::sync_channel(16);
    let spawn = |name: &str, work: Work| {
        let sender = sender.clone();
        let work = move || work(&sender).or_else(|error| sender.send(Event::Fatal(error))).is_ok();
        thread::Builder::new().name(name.to_owned()).spawn(work)
    };
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let mut terminal = Terminal::take().context("cannot use the terminal")?;
    spawn(
        "signals",
        Box::new(move |events| signals.forever().try_for_each(|_| send(events, Event::Key(Key::Quit)))),
    )?;
    spawn("keys", Box::new(pass_keys))?;
    spawn("ask", Box::new(move |events| keep_asking(&options, events)))?;

    let mut screen = Screen::default();
    loop {
        terminal.draw(|width, height| screen.lines(width, height, Instant::now())).context("cannot draw")?;
        match events.recv_timeout(INTERVAL) {
            Ok(Event::Sample(sample)) => screen.update(*sample, Instant::now()),
            Ok(Event::NoAnswer(error)) => screen.fail(format!("{error:#}")),
            Ok(Event::Key(Key::Quit)) => return Ok(()),
            Ok(Event::Key(Key::Redraw)) => terminal.forget(),
            Ok(Event::Key(key)) => screen.press(key),
            Ok(Event::Fatal(error)) => return Err(error),
            Err(_) => {}
        }
    }
}

fn send(events: &SyncSender<Event>, event: Event) -> Result<()> {
    events.send(event).ok().context("the view has ended")
}

fn pass_keys(events: &SyncSender<Event>) -> Result<()> {
    loop {
        send(events, Event::Key(top::read_key().context("cannot read the keyboard")?))?;
    }
}

fn keep_asking(options: &Options, events: &SyncSender<Event>) -> Result<()> {
    let (watcher, mut sampler) = (Watcher::open(options)?, Sampler::default());
    loop {
        let event = sample(&watcher, &mut sampler).map(Box::new).map_or_else(Event::NoAnswer, Event::Sample);
        if matches!(event, Event::NoAnswer(_)) {
            // The next answer may come from a new agent, whose totals start from zero.
            sampler = Sampler::default();
        }
        send(events, event)?;
        thread::sleep(INTERVAL);
    }
}
