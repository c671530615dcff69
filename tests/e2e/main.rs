//! The real binary, run in fresh folders against the stand-ins in `tests/standins`.
//! The tests that need real TensorRT, Triton or an S3 server are in `tests/python`.
#![allow(clippy::disallowed_methods, clippy::print_stderr)]

mod support;

mod bad_input;
mod builders;
mod cache_commands;
mod concurrency;
mod configs;
mod crashes;
mod discovery;
mod ensembles;
mod flags;
mod formats;
mod identity;
mod manifest;
mod manual;
mod properties;
mod publishing;
mod remotes;
mod subcommands;
