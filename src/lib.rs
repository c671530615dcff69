//! The code of `triton-provision`. Its command line is the public interface: this library exists for
//! tests, benchmarks and fuzzing, and may change in any release. `docs/architecture.md` is the map.
#![doc(hidden)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod builder;
mod cache;
pub mod cli;
mod discover;
pub mod error;
mod fsx;
pub mod limits;
mod network;
pub mod onnx;
mod own_binary;
mod parallel;
mod plan;
mod profile;
mod provision;
mod recipe;
mod remote;
mod report;
pub mod settings;
mod signals;
mod sources;
mod target;
mod text;
pub mod triton;

pub use recipe::Precision;
