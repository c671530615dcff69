//! TensorRT version numbers, in their several spellings.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
    /// Unknown before TensorRT 10.
    pub build: Option<u32>,
}

impl Version {
    /// From `getInferLibVersion` or trtexec's banner: 8601 is 8.6.1, and 100300 is 10.3.0.
    pub fn decode(number: u32) -> Self {
        let (major, minor) = if number < 10_000 {
            (number / 1000, number / 100 % 10)
        } else {
            (number / 10_000, number / 100 % 100)
        };
        Self { major, minor, patch: number % 100, build: None }
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self { major, minor, patch, build: None }),
            Ok(&[major, minor, patch, build]) => Ok(Self { major, minor, patch, build: Some(build) }),
            _ => Err(format!("{text:?} is not a full version such as 10.3.0.26")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)?;
        self.build.map_or(Ok(()), |build| write!(f, ".{build}"))
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_encodings_decode() {
        let decoded =
            [8601, 100_300, 101_601, 110_100].map(|number| super::Version::decode(number).to_string());
        assert_eq!(decoded, ["8.6.1", "10.3.0", "10.16.1", "11.1.0"]);
    }
}
