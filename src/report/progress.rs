//! Signs of life during long work: indicatif bars on a terminal, plain heartbeats elsewhere.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::{Stream, note, printable, write};
use crate::text;

const HEARTBEAT: Duration = Duration::from_secs(10);

static BARS: OnceLock<MultiProgress> = OnceLock::new();

/// Runs `print` with the bars out of its way.
pub(super) fn suspend<T>(print: impl FnOnce() -> T) -> T {
    match BARS.get() {
        Some(bars) => bars.suspend(print),
        None => print(),
    }
}

/// A bar, if stderr is a terminal that can redraw one. It disappears when dropped.
fn bar(template: &str, title: &str, length: Option<u64>) -> Option<ProgressBar> {
    let dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
    if dumb || !io::stderr().is_terminal() {
        return None;
    }
    let style = ProgressStyle::with_template(template).ok()?.progress_chars("━╸─");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    Some(BARS.get_or_init(MultiProgress::new).add(bar.with_style(style).with_prefix(printable(title))))
}

/// One piece of long work. Its owner calls [`Activity::tick`] several times a second.
pub struct Activity {
    title: String,
    start: Instant,
    last_sign: Instant,
    /// Bytes done and in all.
    transfer: Option<(u64, u64)>,
    bar: Option<ProgressBar>,
    /// The builder's open phases, outermost first.
    phases: Vec<(String, Option<ProgressBar>)>,
}

impl Activity {
    pub fn new(title: String) -> Self {
        let bar = bar("{spinner:.cyan} {prefix:.bold} {elapsed} {wide_msg:.dim}", &title, None);
        Self::with(title, bar, None)
    }

    pub fn transfer(title: String, bytes: u64) -> Self {
        let bar = bar(
            "{prefix:.bold} {bar:24.cyan/dim} {bytes}/{total_bytes} {bytes_per_sec}",
            &title,
            Some(bytes),
        );
        Self::with(title, bar, Some((0, bytes)))
    }

    fn with(title: String, bar: Option<ProgressBar>, transfer: Option<(u64, u64)>) -> Self {
        let start = Instant::now();
        Self { title, start, last_sign: start, transfer, bar, phases: Vec::new() }
    }

    pub fn tick(&mut self) {
        if let Some(bar) = &self.bar {
            bar.tick();
        } else if self.last_sign.elapsed() >= HEARTBEAT {
            self.last_sign = Instant::now();
            let detail = match (self.transfer, self.phases.last()) {
                (Some((done, all)), _) => format!(", {} of {}", text::bytes(done), text::bytes(all)),
                (None, Some((phase, _))) => format!(", {phase}"),
                (None, None) => String::new(),
            };
            note(format!("still {} ({}{detail})", self.title, text::duration(self.start.elapsed())));
        }
    }

    pub fn set_transferred(&mut self, bytes: u64) {
        if let Some((done, _)) = &mut self.transfer {
            *done = bytes;
        }
        if let Some(bar) = &self.bar {
            bar.set_position(bytes);
        }
        self.tick();
    }

    /// A line of a builder's output: beside the spinner, or behind a prefix so that it cannot pass for ours.
    pub fn output(&mut self, builder: &str, line: &str) {
        let line = printable(&line.replace('\t', "    "));
        match &self.bar {
            Some(bar) => bar.set_message(line),
            None => {
                self.last_sign = Instant::now();
                write(Stream::Stderr, format!("[{builder}] {line}"));
            }
        }
    }

    pub fn start_phase(&mut self, name: &str, steps: u64) {
        let title = format!("{}{name}", "  ".repeat(self.phases.len() + 1));
        let bar = bar("{prefix:56!} {bar:14.cyan/dim} {pos}/{len}", &title, Some(steps));
        bar.iter().for_each(ProgressBar::tick);
        self.phases.push((name.to_owned(), bar));
    }

    pub fn advance_phase(&mut self, name: &str, steps_done: u64) {
        if let Some((_, Some(bar))) = self.phases.iter().rfind(|(phase, _)| phase == name) {
            bar.set_position(steps_done);
        }
    }

    pub fn finish_phase(&mut self, name: &str) {
        if let Some(index) = self.phases.iter().rposition(|(phase, _)| phase == name) {
            self.phases.remove(index);
        }
    }
}
