//! The hook through which tests abort or fail one file-system step. Release builds hold no trace of it.
//!
//! `TRITON_PROVISION_TEST_FAULT` is `abort:N`, `ENOSPC:N`, `EROFS:N` or `EIO:N` for the Nth step of
//! the process, or `nolock` for a file system without locks.

#[cfg(not(feature = "fault-injection"))]
mod hook {
    pub fn step(_operation: &str, _path: &std::path::Path) -> std::io::Result<()> {
        Ok(())
    }

    pub fn locks_work() -> bool {
        true
    }
}

#[cfg(feature = "fault-injection")]
mod hook {
    use std::io::{self, Write};
    use std::path::Path;
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use nix::errno::Errno;
    use nix::sys::signal::{Signal, raise};

    use crate::fsx::At;

    static FAULT: LazyLock<String> =
        LazyLock::new(|| std::env::var("TRITON_PROVISION_TEST_FAULT").unwrap_or_default());
    static STEPS: AtomicUsize = AtomicUsize::new(0);

    pub fn step(operation: &str, path: &Path) -> io::Result<()> {
        let Some((kind, at)) = FAULT.split_once(':') else { return Ok(()) };
        if at.parse() != Ok(STEPS.fetch_add(1, Ordering::SeqCst) + 1) {
            return Ok(());
        }
        writeln!(io::stderr(), "injected fault: {kind} at {operation} {}", path.display())?;
        let errno = match kind {
            "ENOSPC" => Errno::ENOSPC,
            "EROFS" => Errno::EROFS,
            "EIO" => Errno::EIO,
            _ => return raise(Signal::SIGKILL).at(operation, path),
        };
        Err(errno).at(operation, path)
    }

    pub fn locks_work() -> bool {
        *FAULT != "nolock"
    }
}

pub use hook::{locks_work, step};
