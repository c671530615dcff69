//! TensorRT called from Rust, in a worker process of our own binary: a crash in the library is a
//! failed build, and a run that hits never loads it.

pub mod worker;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::{Build, Builder, select_device};
use crate::error::Result;
use crate::fsx::{self, paths};
use crate::own_binary;
use crate::profile::Profile;
use crate::recipe::{BuildOptions, Recipe};
use crate::target::{Library, Runtime};

// The bindings need the C++ runtime, and loading that as a shared library would add a third to every warm start.
#[allow(unsafe_code)]
#[link(name = "stdc++", kind = "static", modifiers = "-bundle")]
// SAFETY: nothing is declared.
unsafe extern "C" {}

/// A C++ runtime built on glibc 2.36 refers to this, and Triton's Ubuntu 22.04 images have 2.35.
#[allow(unsafe_code)]
// SAFETY: this has the signature and the meaning of glibc's function.
#[unsafe(no_mangle)]
extern "C" fn arc4random() -> u32 {
    getrandom::u32().unwrap_or_else(|_| std::process::abort())
}

const RUNTIME: Runtime =
    if cfg!(feature = "native-tensorrt") { Runtime::Tensorrt } else { Runtime::TensorrtRtx };

/// What the worker is to do, handed over as a file in the staging folder.
#[derive(Serialize, Deserialize)]
struct Order {
    library: PathBuf,
    parser: PathBuf,
    onnx: PathBuf,
    plan: PathBuf,
    plugins: Vec<PathBuf>,
    profiles: Vec<Profile>,
    shape_tensors: Vec<String>,
    options: BuildOptions,
}

struct Native {
    parser: PathBuf,
}

pub fn find(runtime: Runtime, library: &Library) -> Result<Box<dyn Builder>, String> {
    if runtime != RUNTIME {
        return Err(format!("this binary was compiled for {RUNTIME}"));
    }
    // The bindings call through C++ vtables, which another minor version may have laid out differently.
    let ((major, minor), found) = (worker::bindings_version(), library.version);
    if (found.major, found.minor) != (major, minor) {
        return Err(format!("its bindings are for {RUNTIME} {major}.{minor}, but the library is {found}"));
    }
    let stem = if RUNTIME == Runtime::Tensorrt { "libnvonnxparser" } else { "libtensorrt_onnxparser_rtx" };
    let parser = paths::parent(&library.path).join(format!("{stem}.so.{major}"));
    if !parser.exists() {
        return Err(format!("the ONNX parser {} is missing", parser.display()));
    }
    Ok(Box::new(Native { parser }))
}

impl Builder for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn program(&self) -> &Path {
        Path::new("built in")
    }

    fn refusal(&self, recipe: &Recipe) -> Option<String> {
        (!recipe.options.builder_args.is_empty())
            .then(|| "it has no command line to take --builder-arg".into())
    }

    fn command(&self, build: &Build<'_>) -> Result<Command> {
        let order = Order {
            library: build.machine.library.path.clone(),
            parser: self.parser.clone(),
            onnx: build.onnx.to_owned(),
            plan: build.plan.to_owned(),
            plugins: build.recipe.plugins.clone(),
            profiles: build.recipe.shapes.profiles.clone(),
            shape_tensors: build.recipe.shapes.shape_tensors.iter().cloned().collect(),
            options: build.recipe.options.clone(),
        };
        let path = build.plan.with_file_name("order.json");
        fsx::write_all(&fsx::create_new(&path, fsx::PUBLIC_FILE)?, &path, &serde_json::to_vec(&order)?)?;
        let mut command = own_binary::internal();
        command.arg("build").arg(path);
        select_device(&mut command, build.machine);
        Ok(command)
    }
}
