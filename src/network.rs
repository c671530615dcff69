//! The async runtime and TLS. Both start at the first request, so a local hit pays for neither.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Runtime};

use crate::error::{Result, error};

pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let start = || {
        // Deprecated for lacking post-quantum key exchange, but it needs no CMake and runs no code at start-up.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        Builder::new_multi_thread().worker_threads(cores.clamp(2, 8)).enable_all().build()
    };
    RUNTIME
        .get_or_init(start)
        .as_ref()
        .map_err(|problem| error!(Other, "cannot start the network runtime: {problem}"))
}

/// An error with its root cause, which HTTP clients tend to leave out.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let text = error.to_string();
    let root = std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default();
    if text.contains(&root) { text } else { format!("{text}: {root}") }
}
