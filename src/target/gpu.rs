//! The GPU's identity, and how long an answer from the driver stays true.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{library, probe};
use crate::cache::Memos;
use crate::error::{Result, error};
use crate::fsx;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ComputeCapability(pub u32, pub u32);

impl FromStr for ComputeCapability {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts =
            text.trim().split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        parts
            .map(|(major, minor)| Self(major, minor))
            .ok_or_else(|| format!("{text:?} is not a compute capability such as 8.9"))
    }
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A kind of GPU: what two devices must share for one plan to serve both.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub compute_capability: ComputeCapability,
    pub multiprocessors: u32,
}

impl FromStr for Gpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!("{text:?} is not NAME:CAPABILITY:SMS, such as \"NVIDIA L4:8.9:58\"; `doctor` prints it")
        };
        let [multiprocessors, capability, name] = text.rsplitn(3, ':').collect::<Vec<_>>()[..] else {
            return Err(wrong());
        };
        Ok(Self {
            name: name.trim().to_owned(),
            compute_capability: capability.parse().map_err(|_| wrong())?,
            multiprocessors: multiprocessors.trim().parse().map_err(|_| wrong())?,
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.name, self.compute_capability, self.multiprocessors)
    }
}

/// One GPU in this machine. Only `gpu` reaches a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub gpu: Gpu,
    pub uuid: String,
    pub ordinal: u32,
}

pub(super) fn identify(ordinal: u32, memos: &Memos) -> Result<Device> {
    let scope = memo_scope(Path::new("/"), ordinal, std::env::vars_os()).map(|mut scope| {
        scope.extend(
            library::find_loadable(&["libcuda.so.1".to_owned()]).unwrap_or_default().as_os_str().as_bytes(),
        );
        scope
    });
    memos.remember("gpu-1", scope.as_deref(), || {
        probe::ask(["probe-gpu".as_ref(), ordinal.to_string().as_ref()]).map_err(|problem| {
            error!(
                Other,
                "cannot identify the GPU: {problem}; give the container a GPU (docker run --gpus), check --device and \
                 CUDA_VISIBLE_DEVICES, or state one for lookups with --gpu"
            )
        })
    })
}

/// Everything that decides which GPU an ordinal means, or `None` where that cannot be told without the driver.
fn memo_scope(
    root: &Path,
    ordinal: u32,
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Option<Vec<u8>> {
    let driver = root.join("proc/driver/nvidia");
    let read = |path: &Path| fsx::read(path, 1 << 16).ok();
    let names = |folder: &Path| fsx::list(folder).unwrap_or_default();
    let starts = |name: &OsString, prefix: &str| name.as_bytes().starts_with(prefix.as_bytes());

    let mut parts = vec![read(&driver.join("version"))?, read(&root.join("proc/sys/kernel/random/boot_id"))?];
    let gpus = names(&driver.join("gpus"));
    // MIG instances come and go within a boot.
    let capabilities = driver.join("capabilities");
    let mig = |gpu: &OsString| starts(gpu, "gpu") && !names(&capabilities.join(gpu).join("mig")).is_empty();
    let mut variables: Vec<_> =
        variables.filter(|(name, _)| starts(name, "CUDA_") || name == "NVIDIA_VISIBLE_DEVICES").collect();
    variables.sort();
    let names_mig = variables.iter().any(|(_, value)| value.to_string_lossy().contains("MIG-"));
    if gpus.is_empty() || names_mig || names(&capabilities).iter().any(mig) {
        return None;
    }
    // A scheduler may hide GPUs by cgroup while every device node stays visible.
    parts.extend(read(&root.join("proc/self/cgroup")));
    let nodes = names(&root.join("dev")).into_iter().filter(|name| starts(name, "nvidia"));
    let variables = variables.into_iter().flat_map(<[OsString; 2]>::from);
    parts.extend(gpus.into_iter().chain(nodes).chain(variables).map(OsString::into_encoded_bytes));
    parts.push(ordinal.to_string().into_bytes());
    Some(parts.join(&0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stated_gpu_reads_back() {
        assert_eq!("NVIDIA L4:8.9:58".parse::<Gpu>().unwrap().to_string(), "NVIDIA L4:8.9:58");
        assert!("L4:89:58".parse::<Gpu>().is_err());
    }

    #[test]
    fn the_memo_follows_boot_driver_and_visible_devices_and_stops_at_mig() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| {
            let path = root.path().join(path);
            fsx::create_dirs(path.parent().unwrap(), 0o755).unwrap();
            fsx::remove(&path).unwrap();
            fsx::write_new(&path, text.as_bytes(), 0o644).unwrap();
        };
        let scope = |ordinal, visible: &str| {
            memo_scope(root.path(), ordinal, [("CUDA_VISIBLE_DEVICES".into(), visible.into())].into_iter())
        };
        put("proc/sys/kernel/random/boot_id", "a");
        assert_eq!(scope(0, "0"), None, "no driver folder");
        put("proc/driver/nvidia/version", "580");
        put("proc/driver/nvidia/gpus/0000:01:00.0/information", "");
        let mut seen = vec![scope(0, "0").unwrap(), scope(1, "0").unwrap(), scope(0, "1").unwrap()];
        for (path, text) in [
            ("proc/sys/kernel/random/boot_id", "b"),
            ("proc/driver/nvidia/version", "590"),
            ("dev/nvidia3", ""),
        ] {
            put(path, text);
            seen.push(scope(0, "0").unwrap());
        }
        assert_eq!(seen.iter().collect::<std::collections::HashSet<_>>().len(), seen.len());
        assert_eq!(scope(0, "MIG-1234"), None);
        put("proc/driver/nvidia/capabilities/gpu0/mig/gi1/access", "");
        assert_eq!(scope(0, "0"), None);
    }
}
