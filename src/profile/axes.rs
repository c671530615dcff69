//! Shapes as users type them.

use std::fmt;
use std::str::FromStr;

use super::Range;
use crate::{limits, text};

/// A size or a batch: plain decimal digits, from 1 to the axis limit.
pub fn parse_size(text: &str) -> Result<u64, String> {
    parse_value(text).ok().filter(|&size| size > 0).ok_or_else(|| not_a_number(text, 1))
}

/// Like a size, but the value of a shape tensor may also be 0.
fn parse_value(text: &str) -> Result<u64, String> {
    let digits = Some(text.trim()).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
    digits
        .and_then(|digits| digits.parse().ok())
        .filter(|&n| n <= limits::AXIS)
        .ok_or_else(|| not_a_number(text, 0))
}

fn not_a_number(text: &str, least: u64) -> String {
    format!("{text:?} is not a whole number from {least} to {}", limits::AXIS)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AxisSpec {
    /// The batch times this factor: `N`, `2N`.
    Batch(u64),
    Sized(Range),
}

impl FromStr for AxisSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix(['N', 'n']) {
            Some("") => Ok(Self::Batch(1)),
            Some(factor) => parse_size(factor).map(Self::Batch),
            None => match text.split(':').map(parse_value).collect::<Result<Vec<_>, _>>().as_deref() {
                Ok(&[size]) => Ok(Self::Sized(Range::fixed(size))),
                Ok(&[min, opt, max]) => Range::new(min, opt, max).map(Self::Sized),
                _ => Err(format!("{text:?} is not an axis such as N, 2N, 256 or 1:128:256")),
            },
        }
    }
}

impl fmt::Display for AxisSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(1) => f.write_str("N"),
            Self::Batch(factor) => write!(f, "{factor}N"),
            Self::Sized(range) => range.fmt(f),
        }
    }
}

/// One input in full: `N,3,544,960`.
#[derive(Clone, Debug, PartialEq)]
pub struct Axes(pub Vec<AxisSpec>);

impl FromStr for Axes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::join(&self.0, ","))
    }
}

/// The value of trtexec's `--minShapes` and its siblings: `name:1x3x224x224,'other:0':1x8`.
#[derive(Clone, Debug, PartialEq)]
pub struct TrtexecShapes(pub Vec<(String, Vec<u64>)>);

impl FromStr for TrtexecShapes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (name, dims) = entry
                .trim()
                .rsplit_once(':')
                .ok_or_else(|| format!("{entry:?} is not of the form name:1x3x224x224"))?;
            let name = name.strip_prefix('\'').and_then(|name| name.strip_suffix('\'')).unwrap_or(name);
            Ok((name.to_owned(), dims.split('x').map(parse_value).collect::<Result<_, _>>()?))
        };
        text.split(',').map(entry).collect::<Result<_, String>>().map(Self)
    }
}

impl TrtexecShapes {
    /// Joins the three flags into one shape per input. As in trtexec, `opt` alone fixes the shapes.
    pub fn combine(
        min: Option<&Self>,
        opt: Option<&Self>,
        max: Option<&Self>,
    ) -> Result<Vec<(String, Axes)>, String> {
        let (min, opt, max) = match (min, opt, max) {
            (None, None, None) => return Ok(Vec::new()),
            (None, Some(opt), None) => (opt, opt, opt),
            (Some(min), Some(opt), Some(max)) => (min, opt, max),
            _ => {
                return Err(
                    "give --minShapes, --optShapes and --maxShapes together, or --optShapes alone".into()
                );
            }
        };
        let same_inputs =
            || "--minShapes, --optShapes and --maxShapes must name the same inputs with the same ranks";
        if min.0.len() != opt.0.len() || max.0.len() != opt.0.len() {
            return Err(same_inputs().into());
        }
        let input = |(name, opts): &(String, Vec<u64>)| {
            let [mins, maxes] =
                [min, max].map(|list| list.0.iter().find(|(n, d)| n == name && d.len() == opts.len()));
            let ((_, mins), (_, maxes)) = mins.zip(maxes).ok_or_else(same_inputs)?;
            let axes = (0..opts.len()).map(|i| Range::new(mins[i], opts[i], maxes[i]).map(AxisSpec::Sized));
            let axes =
                axes.collect::<Result<_, _>>().map_err(|problem| format!("input {name}: {problem}"))?;
            Ok((name.clone(), Axes(axes)))
        };
        opt.0.iter().map(input).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_plain_positive_decimals() {
        assert_eq!(parse_size("08"), Ok(8));
        for bad in ["0", "-1", "+4", "abc", "4.0", "", "18446744073709551620", "2147483648"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn axes_read_back_as_typed() {
        assert_eq!("2N, 4,32:64:96,N".parse::<Axes>().unwrap().to_string(), "2N,4,32:64:96,N");
        for bad in ["N,,3", "1:2", "3:2:1", "0N", "NN"] {
            assert!(bad.parse::<Axes>().is_err(), "{bad}");
        }
    }

    #[test]
    fn trtexec_shapes_split_at_the_last_colon_and_lose_their_quotes() {
        let [min, opt, max] = ["a:0:1x3,'b':1", "b:2,'a:0':2x3", "a:0:4x3,b:4"].map(|text| text.parse().ok());
        let shapes = TrtexecShapes::combine(min.as_ref(), opt.as_ref(), max.as_ref()).unwrap();
        let shown: Vec<_> = shapes.iter().map(|(name, axes)| format!("{name}={axes}")).collect();
        assert_eq!(shown, ["b=1:2:4", "a:0=1:2:4,3"]);
        assert!(TrtexecShapes::combine(min.as_ref(), None, max.as_ref()).is_err());
    }
}
