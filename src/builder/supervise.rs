//! Runs a builder so that it can neither outlive us nor pass its output off as ours.
//!
//! The builder joins a process group that a *guard* leads: a child of our own binary that waits for
//! its stdin to close and then kills the group. The kernel closes that pipe however we die, so even
//! SIGKILL leaves no builder, and no child of one, running.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpgrp, getpid};
use serde::{Deserialize, Serialize};

use super::Builder;
use crate::error::{Error, Result, error};
use crate::report::progress::Activity;
use crate::{own_binary, signals, text};

const POLL: Duration = Duration::from_millis(50);
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const LINE_BYTES: u64 = 8 << 10;
const TELLING_LINES: usize = 8;

/// Starts a line of a builder's output that holds a [`Phase`] as JSON.
pub const PHASE_PREFIX: char = '\x1e';

#[derive(Serialize, Deserialize)]
pub enum Phase {
    Start { name: String, steps: u64 },
    Advance { name: String, steps_done: u64 },
    Finish { name: String },
}

/// The body of `internal guard`.
pub fn guard() {
    let _ = SigSet::all().thread_block();
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    // Started by hand, it would be in somebody else's group.
    if getpgrp() == getpid() {
        let _ = killpg(getpid(), Signal::SIGKILL);
    }
}

/// Kills every process in the group on drop.
struct Group {
    guard: Child,
    builder: Option<Child>,
}

impl Group {
    fn id(&self) -> Pid {
        Pid::from_raw(self.guard.id() as i32)
    }

    fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.builder.as_mut().map_or(Ok(None), Child::try_wait)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let start = Instant::now();
        let _ = killpg(self.id(), Signal::SIGTERM);
        while self.builder.is_some() && matches!(self.status(), Ok(None)) && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = killpg(self.id(), Signal::SIGKILL);
        // As PID 1 we also inherit the builder's orphans, which the server would never reap.
        while waitpid(Pid::from_raw(-self.id().as_raw()), None).is_ok() {}
    }
}

pub struct Supervision<'a> {
    /// Such as `building embedder with trtexec`.
    pub title: String,
    pub timeout: Option<Duration>,
    pub log: &'a File,
    pub log_path: &'a Path,
}

pub fn run(builder: &dyn Builder, command: Command, supervision: &Supervision<'_>) -> Result<()> {
    let name = builder.name();
    let mut output = Output {
        builder,
        log: supervision.log,
        activity: Activity::new(supervision.title.clone()),
        seen: Seen::default(),
    };
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| text::shell_word(&word.to_string_lossy()));
    output.keep(&format!("$ {}", text::join(words, " ")));

    let (mut group, lines) = start(command)
        .map_err(|problem| error!(BuildFailed, "cannot start {name}: {problem}; check its installation"))?;
    let start = Instant::now();
    let outcome = loop {
        signals::check()?;
        if let Some(status) = group.status()? {
            break if status.success() { Ok(()) } else { Err(format!("{name} failed ({status})")) };
        }
        if let Some(timeout) = supervision.timeout.filter(|&timeout| start.elapsed() > timeout) {
            break Err(format!("{name} timed out after {}; raise --timeout", text::duration(timeout)));
        }
        match lines.recv_timeout(POLL) {
            Ok(line) => output.take(&line),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => std::thread::sleep(Duration::from_millis(1)),
        }
        output.activity.tick();
    };
    drop(group);
    // Bounded, since a process that left the group may still hold the pipe.
    let end = Instant::now();
    while let Some(line) = lines.recv_timeout(GRACE).ok().filter(|_| end.elapsed() < GRACE) {
        output.take(&line);
    }
    let Seen { errors, last, made_up_shape } = output.seen;
    let (problem, details) = match (outcome, made_up_shape) {
        (Ok(()), None) => return Ok(()),
        (Ok(()), Some(line)) => (
            format!(
                "{name} made up a shape for an input; if that is a shape tensor, give it with --shape-tensor"
            ),
            vec![line],
        ),
        (Err(problem), _) => (problem, if errors.is_empty() { last.into() } else { errors }),
    };
    Err(Error {
        details,
        ..error!(BuildFailed, "{problem}; the full log is {}", supervision.log_path.display())
    })
}

/// Both of the builder's streams go into one pipe, which keeps their order and leaves neither undrained.
fn start(mut command: Command) -> io::Result<(Group, Receiver<String>)> {
    let mut guard = own_binary::internal();
    guard.arg("guard").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let mut group = Group { guard: guard.spawn()?, builder: None };
    let (reader, writer) = io::pipe()?;
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(group.id().as_raw());
    group.builder = Some(command.spawn()?);
    let (sender, lines) = mpsc::sync_channel(1024);
    std::thread::Builder::new().spawn(move || {
        let (mut reader, mut line) = (BufReader::new(reader), Vec::new());
        while matches!(reader.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line), Ok(1..))
            && sender.send(String::from_utf8_lossy(line.trim_ascii_end()).into_owned()).is_ok()
        {
            line.clear();
        }
    })?;
    Ok((group, lines))
}

struct Output<'a> {
    builder: &'a dyn Builder,
    log: &'a File,
    activity: Activity,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    /// The first lines that look like errors, since later ones are mostly their echo.
    errors: Vec<String>,
    last: VecDeque<String>,
    made_up_shape: Option<String>,
}

impl Output<'_> {
    /// A log that cannot be written is no reason to give up a build.
    fn keep(&mut self, line: &str) {
        let _ = self.log.write_all(format!("{line}\n").as_bytes());
    }

    fn take(&mut self, line: &str) {
        match line.strip_prefix(PHASE_PREFIX).and_then(|json| serde_json::from_str(json).ok()) {
            Some(Phase::Start { name, steps }) => self.activity.start_phase(&name, steps),
            Some(Phase::Advance { name, steps_done }) => self.activity.advance_phase(&name, steps_done),
            Some(Phase::Finish { name }) => self.activity.finish_phase(&name),
            None => {
                self.keep(line);
                if !line.is_empty() {
                    self.activity.output(self.builder.name(), line);
                    self.note(line);
                }
            }
        }
    }

    fn note(&mut self, line: &str) {
        let seen = &mut self.seen;
        let is_error = ["[E]", "[!]", "Error:", "ERROR", "error:", "Unknown option"]
            .iter()
            .any(|sign| line.contains(sign));
        // trtexec's `&&&&` lines echo its arguments, which could hold any of these words.
        if line.starts_with("&&&&") {
            return;
        }
        if is_error && seen.errors.len() < TELLING_LINES {
            seen.errors.push(line.to_owned());
        }
        if self.builder.made_up_shape().is_some_and(|sign| line.contains(sign)) {
            seen.made_up_shape = Some(line.to_owned());
        }
        seen.last.push_back(line.to_owned());
        if seen.last.len() > TELLING_LINES {
            seen.last.pop_front();
        }
    }
}
