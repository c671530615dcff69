//! External data: weights in files beside the model, found the way TensorRT's parser finds them.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use super::schema::entry;
use super::wire::{Reader, Span, Value};
use crate::error::{Result, bail, error};
use crate::fsx::paths;

/// Where one tensor's bytes lie.
#[derive(Default)]
pub(super) struct Reference {
    location: String,
    pub offset: u64,
    /// Zero means the whole file.
    pub length: u64,
}

impl Reference {
    /// Takes in one `external_data` entry.
    pub fn add(&mut self, reader: &mut Reader<impl Read + Seek>, mut message: Span) -> Result<()> {
        let (mut key, mut value) = (String::new(), String::new());
        while let Some(field) = reader.next(&mut message)? {
            match (field.number, field.value) {
                (entry::KEY, Value::Bytes(span)) => key = reader.string(span)?,
                (entry::VALUE, Value::Bytes(span)) => value = reader.string(span)?,
                _ => {}
            }
        }
        let number = || {
            value
                .parse()
                .map_err(|_| error!(Invalid, "has the external-data {key} {value:?}, which is not a size"))
        };
        match key.as_str() {
            "offset" => self.offset = number()?,
            "length" => self.length = number()?,
            "location" => self.location = value,
            _ => {}
        }
        Ok(())
    }

    /// The file's name relative to the model's folder, normalised as text.
    pub fn file(&self) -> Result<String> {
        let mut parts = Vec::new();
        for part in self.location.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part != ".." {
                parts.push(part);
            } else if parts.pop().is_none() {
                bail!(
                    Invalid,
                    "names the external-data file {:?} outside its own folder, which TensorRT refuses; \
                     save the model with its data beside it",
                    self.location
                );
            }
        }
        if parts.is_empty() {
            bail!(Invalid, "has a tensor with external data but no file name; export it again");
        }
        Ok(parts.join("/"))
    }
}

/// An external-data file lies beside the model's path as typed, even where that path is a link.
pub fn external_path(model: &Path, file: &str) -> PathBuf {
    paths::parent(model).join(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_are_normalised_and_may_not_escape() {
        let file =
            |location: &str| Reference { location: location.into(), ..Reference::default() }.file().ok();
        assert_eq!(file("/w/./a/../data.bin").as_deref(), Some("w/data.bin"));
        assert_eq!(file("a/../../data.bin"), None);
        assert_eq!(file(""), None);
    }
}
