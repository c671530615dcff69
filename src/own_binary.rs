//! Children that are this very program: the probes, the builder's guard and the native builder.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// `triton-provision internal`, to which the caller adds the rest.
pub fn internal() -> Command {
    // This link still leads to the running binary after an upgrade has replaced its file.
    let running = Path::new("/proc/self/exe");
    let mut command = if running.exists() {
        Command::new(running)
    } else {
        Command::new(std::env::current_exe().unwrap_or_default())
    };
    command.arg0("triton-provision").arg("internal");
    command
}
