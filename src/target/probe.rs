//! The calls into TensorRT and the CUDA driver. They run in a child of our own binary, so that a
//! broken library cannot crash a run and the process that becomes the server has loaded neither.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::path::Path;
use std::process::Stdio;

use libloading::Library;
use serde::de::DeserializeOwned;

use super::{ComputeCapability, Device, Gpu, Version};
use crate::{own_binary, text};

/// Runs `internal ARGUMENTS...` and reads the answer that it prints last.
pub(super) fn ask<T: DeserializeOwned>(arguments: [&OsStr; 2]) -> Result<T, String> {
    let output = own_binary::internal().args(arguments).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot start the probe: {error}"))?;
    let answer = output.stdout.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    serde_json::from_slice(answer).unwrap_or_else(|_| {
        Err(format!(
            "the probe failed ({}) {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        ))
    })
}

pub fn load(name: &OsStr) -> Result<Library, String> {
    // SAFETY: loading runs the library's initialisers. It is the library that the server itself will
    // load, and this process does nothing else.
    unsafe { Library::new(name) }.map_err(|error| explain(&error))
}

fn explain(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

pub fn library_version(path: &Path) -> Result<Version, String> {
    let library = load(path.as_os_str())?;
    let call = |name: &str| {
        // SAFETY: NvInferRuntime.h declares each of these as `extern "C" int32_t f()`.
        let number =
            unsafe { library.get::<unsafe extern "C" fn() -> i32>(name).map_err(|error| explain(&error))?() };
        u32::try_from(number).map_err(|_| format!("{name} returned {number}"))
    };
    let version = match call("getInferLibMajorVersion") {
        Ok(major) => Version {
            major,
            minor: call("getInferLibMinorVersion")?,
            patch: call("getInferLibPatchVersion")?,
            build: Some(call("getInferLibBuildVersion")?),
        },
        Err(_) => Version::decode(call("getInferLibVersion")?),
    };
    // TensorRT is not written to be unloaded.
    std::mem::forget(library);
    Ok(version)
}

pub fn device(ordinal: u32) -> Result<Device, String> {
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
    const COMPUTE_CAPABILITY_MINOR: c_int = 76;

    // The driver starts threads, so it must never be unloaded.
    let cuda = Box::leak(Box::new(load("libcuda.so.1".as_ref())?));
    macro_rules! call {
        ($name:literal($($argument:expr => $type:ty),*)) => {{
            // SAFETY: the signature is the one in cuda.h, and each pointer is to a live local of the size stated.
            let status = unsafe {
                let function = cuda.get::<unsafe extern "C" fn($($type),*) -> c_int>($name);
                function.map_err(|error| explain(&error))?($($argument),*)
            };
            match status {
                0 => Ok(()),
                100 => Err("the CUDA driver sees no GPU".to_owned()),
                101 => Err(format!("there is no device {ordinal}")),
                34 => Err("libcuda.so.1 is the CUDA toolkit's stub, not a driver".to_owned()),
                _ => Err(format!("{} failed with CUDA error {status}", $name)),
            }
        }};
    }
    let (mut device, mut name, mut uuid) = (0, [0u8; 256], [0u8; 16]);
    let ordinal_for_c = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
    call!("cuInit"(0 => u32))?;
    call!("cuDeviceGet"(&raw mut device => *mut c_int, ordinal_for_c => c_int))?;
    call!("cuDeviceGetName"(name.as_mut_ptr().cast() => *mut c_char, 255 => c_int, device => c_int))?;
    call!("cuDeviceGetUuid_v2"(&raw mut uuid => *mut [u8; 16], device => c_int))?;
    let attribute = |which: c_int| {
        let mut value = 0;
        call!("cuDeviceGetAttribute"(&raw mut value => *mut c_int, which => c_int, device => c_int))?;
        u32::try_from(value).map_err(|_| format!("attribute {which} of the device is {value}"))
    };
    let gpu = Gpu {
        name: CStr::from_bytes_until_nul(&name)
            .map(CStr::to_string_lossy)
            .unwrap_or_default()
            .trim()
            .to_owned(),
        compute_capability: ComputeCapability(
            attribute(COMPUTE_CAPABILITY_MAJOR)?,
            attribute(COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(MULTIPROCESSOR_COUNT)?,
    };
    Ok(Device { gpu, uuid: text::hex(&uuid), ordinal })
}
