//! The first bytes of a TensorRT plan, which tell what built it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::target::{Runtime, Version};

#[derive(Debug, PartialEq)]
pub struct Header {
    pub runtime: Runtime,
    /// Meaningless before TensorRT 10, whose layout is not documented.
    pub version: Version,
    /// The size of the whole plan, where the header holds it.
    size: Option<u64>,
}

impl Header {
    pub fn read(file: &File) -> Result<Self, String> {
        let mut bytes = [0; 28];
        file.read_exact_at(&mut bytes, 0).map_err(|_| "is too short to be a plan")?;
        Self::parse(bytes)
    }

    fn parse(bytes: [u8; 28]) -> Result<Self, String> {
        let [magic, b't', b'r', b't', .., s0, s1, s2, s3, s4, s5, s6, s7, major, minor, patch, build] = bytes
        else {
            return Err("does not start like a TensorRT plan".into());
        };
        let version = Version {
            major: major.into(),
            minor: minor.into(),
            patch: patch.into(),
            build: Some(build.into()),
        };
        Ok(match magic {
            b'v' => Self {
                runtime: Runtime::TensorrtRtx,
                version,
                size: Some(u64::from_le_bytes([s0, s1, s2, s3, s4, s5, s6, s7])),
            },
            _ => Self { runtime: Runtime::Tensorrt, version, size: None },
        })
    }

    /// Errors read as the rest of a sentence about the plan.
    pub fn check(&self, file_size: u64, runtime: Runtime, version: Version) -> Result<(), String> {
        // The header has one byte for the build number.
        let expected = Version { build: version.build.map(|build| build % 256), ..version };
        let same_version = match version.build {
            Some(_) => self.version == expected,
            None if version.major >= 10 => Version { build: None, ..self.version } == version,
            // All that can be said under TensorRT 8 is that the plan is not plainly from a later one.
            None => !(10..=20).contains(&self.version.major),
        };
        if self.runtime != runtime || !same_version {
            return Err(format!(
                "is from {} {}, which {runtime} {version} cannot load",
                self.runtime, self.version
            ));
        }
        match self.size.filter(|&size| size != file_size) {
            Some(size) => Err(format!("has {file_size} of its {size} bytes")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(magic: &[u8; 4], stamp: [u8; 4], runtime: Runtime, version: &str) -> Result<(), String> {
        let bytes = [&magic[..], &[0; 12], &100u64.to_le_bytes(), &stamp].concat();
        Header::parse(bytes.try_into().unwrap())?.check(100, runtime, version.parse().unwrap())
    }

    #[test]
    fn all_four_parts_and_the_runtime_must_match() {
        assert_eq!(check(b"ftrt", [10, 3, 0, 26], Runtime::Tensorrt, "10.3.0.26"), Ok(()));
        assert_eq!(check(b"vtrt", [1, 7, 1, 116], Runtime::TensorrtRtx, "1.7.1.116"), Ok(()));
        assert_eq!(check(b"ptrt", [0; 4], Runtime::Tensorrt, "8.6.1"), Ok(()));
        assert!(check(b"ftrt", [10, 3, 0, 30], Runtime::Tensorrt, "10.3.0.26").is_err());
        assert!(check(b"ftrt", [10, 3, 0, 26], Runtime::Tensorrt, "8.6.1").is_err());
        assert!(check(b"vtrt", [10, 3, 0, 26], Runtime::Tensorrt, "10.3.0.26").is_err());
        assert!(check(b"junk", [10, 3, 0, 26], Runtime::Tensorrt, "10.3.0.26").is_err());
    }
}
