//! What this binary does as its own child, and for packaging. None of it is public.

use std::path::PathBuf;

use clap::Subcommand;

use crate::builder::supervise;
use crate::error::Result;
use crate::report;
use crate::target::probe;

#[derive(Subcommand)]
pub enum Internal {
    ProbeLibrary {
        path: PathBuf,
    },
    ProbeGpu {
        ordinal: u32,
    },
    Guard,
    #[cfg(feature = "native")]
    Build {
        order: PathBuf,
    },
    /// Writes the manual pages into a folder.
    Man {
        folder: PathBuf,
    },
}

impl Internal {
    pub fn run(self) -> Result<()> {
        match self {
            // The line break ends whatever the library may have printed.
            Self::ProbeLibrary { path } => {
                report::data(format!("\n{}", serde_json::to_string(&probe::library_version(&path))?))
            }
            Self::ProbeGpu { ordinal } => {
                report::data(format!("\n{}", serde_json::to_string(&probe::device(ordinal))?))
            }
            Self::Guard => supervise::guard(),
            #[cfg(feature = "native")]
            Self::Build { order } => crate::builder::native::worker::run(&order)?,
            Self::Man { folder } => clap_mangen::generate_to(super::command(), folder)?,
        }
        Ok(())
    }
}
