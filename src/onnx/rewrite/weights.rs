//! Tensors whose bytes stay on disk, and are read and written a piece at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::error::{Result, bail};
use crate::fsx::{self, At};
use crate::onnx::DataType;
use crate::onnx::wire::Span;
use crate::signals;

/// Small enough for a piece and its conversion to stay in the CPU's cache.
const PIECE_ELEMENTS: usize = 64 << 10;

pub struct Source {
    pub file: File,
    pub path: PathBuf,
}

/// Little-endian, as in `raw_data`.
#[derive(Clone, Default)]
pub enum Data {
    /// There are no bytes, or they are in a typed field that is copied along with `rest`.
    #[default]
    Opaque,
    Memory(Vec<u8>),
    File(Rc<Source>, Span),
}

#[derive(Clone, Default)]
pub struct Tensor {
    pub name: String,
    pub dims: Vec<u64>,
    pub data_type: DataType,
    pub data: Data,
    /// The floating-point type to convert to as it is saved.
    pub save_as: Option<DataType>,
    pub rest: Vec<u8>,
}

impl Data {
    pub fn len(&self) -> u64 {
        match self {
            Self::Opaque => 0,
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, span) => span.len(),
        }
    }

    pub fn each_piece(&self, piece_bytes: usize, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Opaque => Ok(()),
            Self::Memory(bytes) => bytes.chunks(piece_bytes).try_for_each(take),
            Self::File(source, span) => {
                let mut buffer = vec![0; span.len().min(piece_bytes as u64) as usize];
                for offset in (span.start..span.end).step_by(piece_bytes) {
                    signals::check()?;
                    let piece = &mut buffer[..(span.end - offset).min(piece_bytes as u64) as usize];
                    source.file.read_exact_at(piece, offset).at("read", &source.path)?;
                    take(piece)?;
                }
                Ok(())
            }
        }
    }
}

/// The bits of one element, for the types whose values can be read.
pub fn bits(data_type: DataType) -> Option<u64> {
    match data_type {
        DataType::DOUBLE | DataType::INT64 => Some(64),
        DataType::FLOAT | DataType::INT32 => Some(32),
        DataType::FLOAT16 | DataType::BFLOAT16 => Some(16),
        DataType::INT8 | DataType::UINT8 | DataType::FLOAT8E4M3FN => Some(8),
        DataType::INT4 | DataType::UINT4 => Some(4),
        _ => None,
    }
}

pub fn is_float(data_type: DataType) -> bool {
    matches!(data_type, DataType::FLOAT | DataType::FLOAT16 | DataType::BFLOAT16)
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        self.dims.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// Passes the values to `take` in order, in pieces that are a multiple of `row` long.
    pub fn each_values(&self, row: usize, mut take: impl FnMut(&mut [f32]) -> Result<()>) -> Result<()> {
        let Some(bits) = bits(self.data_type) else {
            bail!(Invalid, "the tensor {} is {}, whose values cannot be read", self.name, self.data_type)
        };
        if self.elements().saturating_mul(bits).div_ceil(8) != self.data.len() {
            bail!(
                Invalid,
                "the tensor {} has {} bytes, which do not fit its shape {:?}; export the model again",
                self.name,
                self.data.len(),
                self.dims
            );
        }
        // An even number of rows always ends on a byte.
        let elements = row.max(1) * (PIECE_ELEMENTS / row.max(1)).max(1).next_multiple_of(2);
        let (mut values, mut left) = (Vec::new(), self.elements() as usize);
        self.data.each_piece(elements * bits as usize / 8, |bytes| {
            decode(self.data_type, bytes, &mut values);
            values.truncate(left);
            left -= values.len();
            take(&mut values)
        })
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        self.each_values(1, |values| {
            all.extend_from_slice(values);
            Ok(())
        })?;
        Ok(all)
    }

    /// The largest magnitude, or NaN if there is one.
    pub fn largest(&self) -> Result<f32> {
        let mut largest = 0;
        // Without their sign, floats order like their bits, and comparing those vectorises.
        self.each_values(1, |values| {
            largest = values
                .iter()
                .fold(largest, |largest, value| largest.max((value.to_bits() & 0x7fff_ffff) as i32));
            Ok(())
        })?;
        Ok(f32::from_bits(largest as u32))
    }
}

fn decode(data_type: DataType, bytes: &[u8], values: &mut Vec<f32>) {
    let nibbles = || bytes.iter().flat_map(|&byte| [byte << 4, byte & 0xf0]);
    values.clear();
    match data_type {
        DataType::FLOAT => values.extend(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it))),
        DataType::DOUBLE => {
            values.extend(bytes.as_chunks().0.iter().map(|&it| f64::from_le_bytes(it) as f32))
        }
        DataType::FLOAT16 => {
            values.extend(bytes.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).to_f32()))
        }
        DataType::BFLOAT16 => {
            values.extend(bytes.as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()))
        }
        DataType::INT32 => values.extend(bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it) as f32)),
        DataType::INT64 => values.extend(bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it) as f32)),
        DataType::INT8 => values.extend(bytes.iter().map(|&it| f32::from(it as i8))),
        DataType::UINT8 => values.extend(bytes.iter().map(|&it| f32::from(it))),
        DataType::INT4 => values.extend(nibbles().map(|it| f32::from(it as i8 >> 4))),
        DataType::UINT4 => values.extend(nibbles().map(|it| f32::from(it >> 4))),
        DataType::FLOAT8E4M3FN => values.extend(bytes.iter().map(|&it| decode_fp8(it))),
        _ => {}
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa. It has NaN but no infinity.
fn decode_fp8(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => mantissa * 2f32.powi(-6),
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

/// `data_type` is one of the three that [`is_float`] accepts.
pub fn encode(data_type: DataType, values: &[f32]) -> Vec<u8> {
    match data_type {
        DataType::FLOAT16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            halves.into_iter().map(f16::to_le_bytes).collect::<Vec<_>>().into_flattened()
        }
        DataType::BFLOAT16 => {
            values.iter().map(|&it| bf16::from_f32(it).to_le_bytes()).collect::<Vec<_>>().into_flattened()
        }
        _ => values.iter().map(|it| it.to_le_bytes()).collect::<Vec<_>>().into_flattened(),
    }
}

/// A new file that tensors are appended to.
pub struct Sink {
    source: Rc<Source>,
    length: u64,
}

impl Sink {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            source: Rc::new(Source { file: fsx::create_new(path, fsx::PUBLIC_FILE)?, path: path.to_owned() }),
            length: 0,
        })
    }

    /// Appends one tensor, which `fill` writes through the function that it is given.
    pub fn append(
        &mut self,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<Span> {
        const ALIGNMENT: u64 = 64;
        let padding = self.length.next_multiple_of(ALIGNMENT) - self.length;
        let start = self.length + padding;
        let mut write = |bytes: &[u8]| {
            self.length += bytes.len() as u64;
            Ok(fsx::write_all(&self.source.file, &self.source.path, bytes)?)
        };
        write(&[0; ALIGNMENT as usize][..padding as usize])?;
        fill(&mut write)?;
        Ok(Span { start, end: self.length })
    }

    pub fn data(&self, span: Span) -> Data {
        Data::File(Rc::clone(&self.source), span)
    }

    pub fn remove(self) -> Result<()> {
        Ok(fsx::remove(&self.source.path)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(data_type: DataType, count: u64, bytes: &[u8]) -> Result<Vec<f32>> {
        Tensor { dims: vec![count], data_type, data: Data::Memory(bytes.into()), ..Tensor::default() }
            .values()
    }

    #[test]
    fn narrow_types_decode() {
        assert_eq!(values(DataType::INT4, 3, &[0x8f, 0x07]).unwrap(), [-1.0, -8.0, 7.0]);
        assert_eq!(
            values(DataType::FLOAT8E4M3FN, 3, &[0x7e, 0xb8, 0x01]).unwrap(),
            [448.0, -1.0, 2f32.powi(-9)]
        );
        assert!(values(DataType::FLOAT, 2, &[0; 4]).is_err());
    }
}
