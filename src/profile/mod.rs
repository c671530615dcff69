//! Optimization profiles: which shapes a plan accepts, and which plan best serves a request.

mod axes;
mod rank;
mod resolve;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

pub use axes::{Axes, AxisSpec, TrtexecShapes, parse_size};
pub use rank::{Fit, fit};
pub use resolve::{BatchRequest, Layer, ProfileRequest, Shapes, resolve};
use serde::{Deserialize, Serialize};

use crate::text;

/// The sizes that one axis may take, and the one that the plan is tuned for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub struct Range {
    pub min: u64,
    pub opt: u64,
    pub max: u64,
}

impl Range {
    pub fn new(min: u64, opt: u64, max: u64) -> Result<Self, String> {
        if min <= opt && opt <= max {
            Ok(Self { min, opt, max })
        } else {
            Err(format!("{min}:{opt}:{max} is not in the order min:opt:max"))
        }
    }

    pub fn fixed(size: u64) -> Self {
        Self { min: size, opt: size, max: size }
    }

    pub fn as_fixed(self) -> Option<u64> {
        (self.min == self.max).then_some(self.min)
    }

    pub fn covers(self, other: Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    pub fn map(self, change: impl Fn(u64) -> u64) -> Self {
        <[u64; 3]>::from(self).map(change).into()
    }
}

impl From<[u64; 3]> for Range {
    fn from([min, opt, max]: [u64; 3]) -> Self {
        Self { min, opt, max }
    }
}

impl From<Range> for [u64; 3] {
    fn from(range: Range) -> Self {
        [range.min, range.opt, range.max]
    }
}

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split(':').collect::<Vec<_>>()[..] {
            [size] => Ok(Self::fixed(parse_size(size)?)),
            [min, opt, max] => Self::new(parse_size(min)?, parse_size(opt)?, parse_size(max)?),
            _ => Err(format!("{text:?} is not a size such as 256 or a range such as 1:128:256")),
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_fixed() {
            Some(size) => write!(f, "{size}"),
            None => write!(f, "{}:{}:{}", self.min, self.opt, self.max),
        }
    }
}

/// A range for every axis of every dynamic input, by the input's name in the engine.
/// For a shape tensor the ranges are of its values. A static model has one empty profile.
pub type Profile = BTreeMap<String, Vec<Range>>;

/// Such as `ids=1:4:4,256 mask=1:4:4,256`.
pub fn describe(profiles: &[Profile]) -> String {
    let one = |profile: &Profile| {
        text::join(profile.iter().map(|(name, axes)| format!("{name}={}", text::join(axes, ","))), " ")
    };
    text::join(profiles.iter().map(one), " | ")
}
