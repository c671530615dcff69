//! Ends the run with status 128+n on a signal. The kernel drops unhandled signals sent to PID 1,
//! so an entrypoint has to do this itself.
//!
//! Every step of a run is safe to kill, so a signal normally exits at once. While a [`Deferral`]
//! lives it is only noted, so that a builder is stopped and a lease given back before the exit.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::error::{Error, Result, Status};

static RECEIVED: AtomicI32 = AtomicI32::new(0);
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

#[allow(unsafe_code)]
extern "C" fn on_signal(number: libc::c_int) {
    let repeated = RECEIVED.swap(number, SeqCst) != 0;
    if repeated || DEFERRALS.load(SeqCst) == 0 {
        // SAFETY: `_exit` is async-signal-safe and takes any status.
        unsafe { libc::_exit(128 + number) }
    }
}

#[allow(unsafe_code)]
pub fn install() {
    let action = SigAction::new(SigHandler::Handler(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP] {
        // SAFETY: the handler touches only atomics and calls only `_exit`.
        let before = unsafe { sigaction(signal, &action) };
        if let Ok(before) = before
            && signal == Signal::SIGHUP
            && matches!(before.handler(), SigHandler::SigIgn)
        {
            // SAFETY: this puts back "ignore", which `nohup` asked for and the server must inherit.
            let _ = unsafe { sigaction(signal, &before) };
        }
    }
}

/// While this lives, the first signal is left for [`check`] to find. A second one still exits at once.
pub struct Deferral(());

pub fn defer() -> Deferral {
    DEFERRALS.fetch_add(1, SeqCst);
    Deferral(())
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, SeqCst);
    }
}

/// Fails if a signal has arrived.
pub fn check() -> Result<()> {
    let number = RECEIVED.load(SeqCst);
    match Signal::try_from(number) {
        Ok(signal) => Err(Error::new(Status::Signal(number as u8), format!("stopped by {signal}"))),
        Err(_) => Ok(()),
    }
}

/// Sleeps, but not through a signal.
pub fn sleep(time: Duration) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        check()?;
        std::thread::sleep(left.min(Duration::from_millis(50)));
    }
    check()
}
