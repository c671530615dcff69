//! The Protocol Buffers wire format, read field by field so that weights are skipped, never loaded.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use crate::error::{Error, Result, bail, error};
use crate::limits;

/// A run of bytes in the file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn len(self) -> u64 {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Varint(u64),
    Fixed32(u32),
    Fixed64,
    /// A string, a message or a packed list, not read yet.
    Bytes(Span),
}

pub struct Field {
    pub number: u32,
    pub value: Value,
    /// The whole field, its tag included.
    pub span: Span,
}

pub struct Reader<R> {
    source: BufReader<R>,
    position: u64,
    size: u64,
}

fn unreadable(error: io::Error) -> Error {
    error!(Invalid, "cannot be read: {error}")
}

fn malformed(offset: u64) -> Error {
    error!(Invalid, "is not valid ONNX (malformed at byte {offset}); export or download it again")
}

impl<R: Read + Seek> Reader<R> {
    pub fn new(mut source: R) -> Result<Self> {
        let size = source.seek(SeekFrom::End(0)).map_err(unreadable)?;
        source.rewind().map_err(unreadable)?;
        Ok(Self { source: BufReader::with_capacity(16 << 10, source), position: 0, size })
    }

    pub fn whole(&self) -> Span {
        Span { start: 0, end: self.size }
    }

    /// Takes the first field off `message`.
    pub fn next(&mut self, message: &mut Span) -> Result<Option<Field>> {
        if message.is_empty() {
            return Ok(None);
        }
        let start = message.start;
        self.seek(start)?;
        let tag = self.varint(*message)?;
        let number =
            u32::try_from(tag >> 3).ok().filter(|&number| number > 0).ok_or_else(|| malformed(start))?;
        let (value, end) = match tag & 7 {
            0 => (Value::Varint(self.varint(*message)?), self.position),
            1 => (Value::Fixed64, self.ahead(8, *message)?.end),
            2 => {
                let length = self.varint(*message)?;
                let bytes = self.ahead(length, *message)?;
                (Value::Bytes(bytes), bytes.end)
            }
            5 => {
                self.ahead(4, *message)?;
                (Value::Fixed32(u32::from_le_bytes(self.array()?)), self.position)
            }
            _ => return Err(malformed(start)),
        };
        message.start = end;
        Ok(Some(Field { number, value, span: Span { start, end } }))
    }

    /// Loads a span, which is known to lie inside the file.
    pub fn bytes(&mut self, span: Span) -> Result<Vec<u8>> {
        self.seek(span.start)?;
        let mut bytes = vec![0; span.len() as usize];
        self.source.read_exact(&mut bytes).map_err(unreadable)?;
        self.position = span.end;
        Ok(bytes)
    }

    pub fn string(&mut self, span: Span) -> Result<String> {
        if span.len() > limits::ONNX_STRING_BYTES {
            bail!(
                Invalid,
                "holds a name of {} bytes, over the limit of {}",
                span.len(),
                limits::ONNX_STRING_BYTES
            );
        }
        String::from_utf8(self.bytes(span)?).map_err(|_| malformed(span.start))
    }

    /// Passes each number of a repeated integer field to `each`, whether or not the field is packed.
    pub fn integers(&mut self, value: Value, mut each: impl FnMut(i64)) -> Result<()> {
        match value {
            Value::Varint(number) => each(number as i64),
            Value::Bytes(span) => {
                self.seek(span.start)?;
                while self.position < span.end {
                    each(self.varint(span)? as i64);
                }
            }
            Value::Fixed32(_) | Value::Fixed64 => return Err(malformed(self.position)),
        }
        Ok(())
    }

    fn seek(&mut self, to: u64) -> Result<()> {
        if to != self.position {
            self.source.seek_relative(to.wrapping_sub(self.position) as i64).map_err(unreadable)?;
            self.position = to;
        }
        Ok(())
    }

    /// The next `length` bytes, which must lie inside `message`.
    fn ahead(&self, length: u64, message: Span) -> Result<Span> {
        match self.position.checked_add(length) {
            Some(end) if end <= message.end => Ok(Span { start: self.position, end }),
            Some(end) if message.end == self.size && end <= limits::ONNX_BYTES => bail!(
                Invalid,
                "is truncated: it has {} bytes and needs at least {end}; download or copy it again",
                self.size
            ),
            _ => Err(malformed(self.position)),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(unreadable)?;
        self.position += N as u64;
        Ok(bytes)
    }

    fn varint(&mut self, message: Span) -> Result<u64> {
        let mut number = 0;
        for shift in (0..70).step_by(7) {
            self.ahead(1, message)?;
            let [byte] = self.array()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed(self.position))
    }
}

/// A message being written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn integer(mut self, field: u32, number: i64) -> Self {
        self.varint(u64::from(field) << 3);
        self.varint(number as u64);
        self
    }

    pub fn bytes(mut self, field: u32, bytes: impl AsRef<[u8]>) -> Self {
        self.varint(u64::from(field) << 3 | 2);
        self.varint(bytes.as_ref().len() as u64);
        self.raw(bytes)
    }

    pub fn each<T: AsRef<[u8]>>(self, field: u32, items: impl IntoIterator<Item = T>) -> Self {
        items.into_iter().fold(self, |message, item| message.bytes(field, item))
    }

    /// Appends fields that are encoded already.
    pub fn raw(mut self, fields: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(fields.as_ref());
        self
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
