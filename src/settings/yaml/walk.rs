//! Walks over a document's text that build nothing: one finds a line, one counts values.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_yaml::Deserializer;

use crate::limits;

/// The line of the key or item that a path leads to.
pub fn line_of(text: &str, path: &[String]) -> Option<usize> {
    Some(Find(path).deserialize(Deserializer::from_str(text)).err()?.location()?.line())
}

/// Fails if the document, with its aliases expanded, has too many values.
pub fn check_size(text: &str) -> Result<(), serde_yaml::Error> {
    let mut left = limits::MANIFEST_VALUES;
    Budget(&mut left).deserialize(Deserializer::from_str(text))
}

/// Gives a visitor the methods that accept any scalar and do nothing with it.
macro_rules! pass_over_scalars {
    () => {
        pass_over_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64);
        pass_over_scalars!(visit_i128: i128, visit_u128: u128, visit_f64: f64, visit_str: &str);

        fn visit_unit<E>(self) -> Result<(), E> {
            Ok(())
        }

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a plain YAML value")
        }
    };
    ($($method:ident: $type:ty),+) => {
        $(fn $method<E>(self, _: $type) -> Result<(), E> {
            Ok(())
        })+
    };
}

/// Fails at the key or item that a path leads to, which makes the parser tell where that is.
struct Find<'a>(&'a [String]);

impl<'de> DeserializeSeed<'de> for Find<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.0.is_empty() {
            deserializer.deserialize_any(Key(None)).map(drop)
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Find<'_> {
    type Value = ();

    pass_over_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (wanted, rest) = (self.0[0].parse::<usize>().ok(), &self.0[1..]);
        for index in 0.. {
            let more = match wanted {
                Some(wanted) if wanted == index => items.next_element_seed(Find(rest))?,
                Some(_) => items.next_element::<IgnoredAny>()?.map(drop),
                // A list of mappings under a merge key.
                None => items.next_element_seed(Find(self.0))?,
            };
            if more.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let (wanted, rest) = (self.0[0].as_str(), &self.0[1..]);
        while let Some(key) = entries.next_key_seed(Key(Some(if rest.is_empty() { wanted } else { "\0" })))? {
            match key.as_str() {
                key if key == wanted => entries.next_value_seed(Find(rest))?,
                "<<" => entries.next_value_seed(Find(self.0))?,
                _ => entries.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }
}

/// Reads a key, but fails on the one given. With none given, it fails on anything.
struct Key<'a>(Option<&'a str>);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        if self.0.is_none_or(|wanted| wanted == key) { Err(E::custom("here")) } else { Ok(key.to_owned()) }
    }
}

/// Walks a document, aliases expanded, until a number of values is used up.
struct Budget<'a>(&'a mut usize);

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let over = || {
            de::Error::custom(format!(
                "it expands to more values than the limit of {}",
                limits::MANIFEST_VALUES
            ))
        };
        *self.0 = self.0.checked_sub(1).ok_or_else(over)?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    pass_over_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Budget(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key_seed(Budget(self.0))?.is_some() {
            entries.next_value_seed(Budget(self.0))?;
        }
        Ok(())
    }
}
