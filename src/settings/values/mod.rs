//! Values that read the same from a flag, a variable and the manifest, where every scalar is text.

mod forms;

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
pub use forms::{List, Named, Short, entries, list};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::profile::{AxisSpec, parse_size};
use crate::text;

/// Matches a value that holds `${VAR}`, which only a run can judge.
const VARIABLE: &str = r"\$\{";

/// Any [`FromStr`] type, from a YAML scalar or from a list of scalars taken as if joined by commas.
#[derive(Clone, Debug, PartialEq)]
pub struct Text<T>(pub T);

impl<T: FromStr> FromStr for Text<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        List::<String>::deserialize(deserializer)?.0.join(",").parse().map_err(de::Error::custom)
    }
}

impl<T> JsonSchema for Text<T> {
    fn schema_name() -> Cow<'static, str> {
        "Value".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number", "boolean", "array"], "items": { "type": ["string", "number"] } })
    }
}

/// Implements `Deserialize` and `JsonSchema` for a scalar that has [`FromStr`].
macro_rules! scalar {
    ($type:ty, $schema:expr) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "1" | "true" | "yes" | "y" | "on" => Ok(Self(true)),
            "0" | "false" | "no" | "n" | "off" | "" => Ok(Self(false)),
            _ => Err(format!("{text:?} is not true or false (also 1, yes, on; 0, no, off)")),
        }
    }
}

scalar!(Switch, json_schema!({ "type": ["boolean", "string", "integer"] }));

/// Whether an optional switch is on.
pub fn on(switch: Option<Switch>) -> bool {
    switch.is_some_and(|switch| switch.0)
}

/// A whole number of at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Count(pub u64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_size(text).map(Self)
    }
}

scalar!(
    Count,
    json_schema!({ "type": ["integer", "string"], "minimum": 1, "pattern": format!("^[0-9]+$|{VARIABLE}") })
);

/// A whole number from 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Number(pub u32);

impl FromStr for Number {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| format!("{text:?} is not a whole number from 0"))
    }
}

scalar!(
    Number,
    json_schema!({ "type": ["integer", "string"], "minimum": 0, "pattern": format!("^[0-9]+$|{VARIABLE}") })
);

/// Splits `1.5GiB` into its number and its lower-case unit.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_lowercase()))
}

/// Bytes. Units are powers of 1024 however they are spelled. Only 0 may go without one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = quantity(text).and_then(|(number, unit)| {
            let power = match unit.as_str() {
                "" if number == 0.0 => 0,
                "b" => 0,
                "k" | "kb" | "ki" | "kib" => 1,
                "m" | "mb" | "mi" | "mib" => 2,
                "g" | "gb" | "gi" | "gib" => 3,
                "t" | "tb" | "ti" | "tib" => 4,
                _ => return None,
            };
            Some(number * 1024f64.powi(power)).filter(|&bytes| bytes < 2f64.powi(62))
        });
        bytes
            .map(|bytes| Self(bytes as u64))
            .ok_or_else(|| format!("{text:?} is not a size with a unit, such as 512MiB or 20GiB"))
    }
}

scalar!(ByteSize, json_schema!({ "type": ["string", "integer"] }));

/// Whole MiB, which is also what a bare number means, as it does to trtexec.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mebibytes(pub u64);

impl FromStr for Mebibytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mebibytes = parse_size(text).or_else(|_| text.parse().map(|ByteSize(bytes)| bytes >> 20))?;
        if (1..=1 << 24).contains(&mebibytes) {
            Ok(Self(mebibytes))
        } else {
            Err(format!("{text:?} is not from 1MiB to 16TiB (a bare number is MiB)"))
        }
    }
}

scalar!(Mebibytes, json_schema!({ "type": ["string", "integer"] }));

/// A length of time. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
        let seconds = quantity(text).and_then(|(number, unit)| {
            let units = [
                ("ms", 0.001),
                ("", 1.0),
                ("s", 1.0),
                ("m", 60.0),
                ("min", 60.0),
                ("h", 3600.0),
                ("d", 86400.0),
            ];
            Some(number * units.iter().find(|(name, _)| *name == unit)?.1)
                .filter(|&seconds| seconds <= CENTURY)
        });
        seconds
            .map(|seconds| Self(Duration::from_secs_f64(seconds)))
            .ok_or_else(|| format!("{text:?} is not a time such as 90s, 30m, 12h or 7d"))
    }
}

scalar!(Time, json_schema!({ "type": ["string", "number"] }));

/// One of a clap enum's names, in any case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OneOf<T>(pub T);

impl<T: ValueEnum> OneOf<T> {
    fn names() -> Vec<String> {
        T::value_variants()
            .iter()
            .filter_map(T::to_possible_value)
            .map(|value| value.get_name().to_owned())
            .collect()
    }
}

impl<T: ValueEnum + 'static> ValueEnum for OneOf<T> {
    fn value_variants<'a>() -> &'a [Self] {
        T::value_variants().iter().cloned().map(Self).collect::<Vec<_>>().leak()
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        self.0.to_possible_value()
    }
}

impl<'de, T: ValueEnum> Deserialize<'de> for OneOf<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let unknown =
            |_| de::Error::custom(format!("{text:?} is not one of {}", text::join(Self::names(), ", ")));
        T::from_str(text.trim(), true).map(Self).map_err(unknown)
    }
}

impl<T: ValueEnum> JsonSchema for OneOf<T> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().rsplit("::").next().unwrap_or_default().into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let names: Vec<String> =
            Self::names().into_iter().flat_map(|name| [name.to_uppercase(), name]).collect();
        // To a YAML 1.1 reader, `on` and `off` are booleans.
        json_schema!({ "anyOf": [{ "enum": names }, { "type": "boolean" }, { "type": "string", "pattern": VARIABLE }] })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    pub min: Option<Count>,
    pub opt: Option<Count>,
    pub max: Count,
}

impl FromStr for Batch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { min: None, opt: None, max: text.parse()? })
    }
}

/// A LoRA file and how strongly to apply it.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdapterRequest {
    /// A safetensors file, or a folder that PEFT saved.
    pub file: PathBuf,
    pub scale: Option<Scale>,
}

impl FromStr for AdapterRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.rsplit_once(':').filter(|(_, scale)| scale.parse::<f32>().is_ok()) {
            Some((file, scale)) => Self { file: file.into(), scale: Some(scale.parse()?) },
            None => Self { file: text.into(), scale: None },
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale(pub f32);

impl FromStr for Scale {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let scale = text.trim().parse::<f32>().ok().filter(|scale| scale.is_finite());
        scale.map(Self).ok_or_else(|| format!("{text:?} is not a number such as 0.8"))
    }
}

scalar!(Scale, json_schema!({ "type": ["number", "string"] }));

/// The range of a named axis, or a multiple of the batch. A size of 0 is refused where it is used.
pub type DimRange = Text<AxisSpec>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_take_the_usual_units() {
        for text in ["4096", "4096M", "4096MiB", "4096 MB", "4G", "4gib"] {
            assert_eq!(text.parse(), Ok(Mebibytes(4096)), "{text}");
        }
        assert_eq!("1.5K".parse(), Ok(ByteSize(1536)));
        assert_eq!("1.5h".parse(), Ok(Time(Duration::from_secs(5400))));
        assert!("20".parse::<ByteSize>().is_err(), "twenty bytes is never what was meant");
        assert!("9999999999999999999999d".parse::<Time>().is_err());
    }

    #[test]
    fn an_adapter_may_have_a_colon_in_its_path() {
        let parse = |text: &str| text.parse::<AdapterRequest>().map(|it| (it.file, it.scale));
        assert_eq!(parse("a:b.safetensors"), Ok(("a:b.safetensors".into(), None)));
        assert_eq!(parse("a:b:-0.5"), Ok(("a:b".into(), Some(Scale(-0.5)))));
        assert!(parse("a:nan").is_err());
    }
}
