//! All output. Until `exec`, stdout holds only markers or their JSON; everything else goes to stderr.

mod event;
mod markers;
pub mod progress;

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

pub use event::{Decision, Event, Reason, ReasonCode};
pub use markers::printable;
use serde::Serialize;

use crate::error::Error;

static JSON: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stream {
    Stdout,
    Stderr,
}

pub fn use_json(json: bool) {
    JSON.store(json, Ordering::Relaxed);
}

pub fn emit(event: &Event<'_>) {
    if JSON.load(Ordering::Relaxed) {
        write_json(event);
    } else {
        let (stream, lines) = markers::render(event);
        write(stream, lines);
    }
}

/// The result of a subcommand, on stdout.
pub fn data(text: impl Into<String>) {
    write(Stream::Stdout, text.into());
}

/// A subcommand's result for people. Names in it cannot break a line or steer the terminal.
pub fn lines(lines: &[String]) {
    lines.iter().for_each(|line| data(printable(line)));
}

/// One line of a subcommand's result for programs. `fields` must be a struct or a map.
pub fn json(event: &str, fields: &impl Serialize) {
    #[derive(Serialize)]
    struct Named<'a, T> {
        event: &'a str,
        #[serde(flatten)]
        fields: T,
    }
    write_json(&Named { event, fields });
}

fn write_json(event: &impl Serialize) {
    #[derive(Serialize)]
    struct Line<T> {
        v: u32,
        #[serde(flatten)]
        event: T,
    }
    data(serde_json::to_string(&Line { v: 1, event }).unwrap_or_default());
}

pub fn note(text: impl AsRef<str>) {
    write(Stream::Stderr, format!("triton-provision: {}", printable(text.as_ref())));
}

pub fn warn(text: impl AsRef<str>) {
    write(Stream::Stderr, format!("WARNING: {}", printable(text.as_ref())));
}

pub fn error(error: &Error) {
    let details: String = error.details.iter().map(|line| format!("\n  {}", printable(line))).collect();
    write(Stream::Stderr, format!("ERROR: {}{details}", printable(&error.message)));
}

/// Output that was held back, so that work done side by side can be reported in order.
#[derive(Default)]
#[must_use]
pub struct Held(Vec<(Stream, String)>);

impl Held {
    pub fn release(self) {
        self.0.into_iter().for_each(|(stream, lines)| write(stream, lines));
    }
}

/// Runs `work` while holding back whatever this thread reports.
pub fn hold<T>(work: impl FnOnce() -> T) -> (T, Held) {
    let outer = HELD.replace(Some(Held::default()));
    let result = work();
    (result, HELD.replace(outer).unwrap_or_default())
}

fn write(stream: Stream, mut lines: String) {
    HELD.with_borrow_mut(|held| {
        if let Some(held) = held {
            return held.0.push((stream, lines));
        }
        lines.push('\n');
        // A reader that went away must not stop the server from starting, so errors are dropped.
        // Stdout is line-buffered, so each marker leaves at once and in one write.
        let _ = progress::suspend(|| match stream {
            Stream::Stdout => io::stdout().write_all(lines.as_bytes()),
            Stream::Stderr => io::stderr().write_all(lines.as_bytes()),
        });
    });
}
