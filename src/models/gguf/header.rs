//! The header of a GGUF file: its metadata, and then the name, type and place of each tensor.
//!
//! No count or length in it is trusted with an allocation.

use super::MOST_TENSORS;
use super::metadata::{Metadata, optional};
use crate::trace::require;
use serde_json::Value as Json;
use std::io::{ErrorKind, Read, Take};

/// The bytes of a header. A vocabulary of 250,000 tokens with its merges takes about 12 MiB.
const LARGEST: u64 = 128 << 20;
/// The values in all keys and arrays. Such a vocabulary has under a million.
const MOST_VALUES: u64 = 1 << 22;
/// A key costs more memory than an element, and files have about fifty.
const MOST_KEYS: u64 = 1 << 16;
/// ggml's own limit.
const MOST_AXES: u32 = 4;
/// What the start of the data is a multiple of, unless the metadata says otherwise.
const USUAL_ALIGNMENT: u64 = 32;
/// The type of a value that is an array.
const ARRAY: u32 = 9;

pub(super) struct Header {
    pub metadata: Metadata,
    pub entries: Vec<Entry>,
}

/// What a header says of a tensor.
pub(super) struct Entry {
    pub name: String,
    /// With the outermost axis first, which is the reverse of the file's order.
    pub shape: Vec<u64>,
    /// Its number in `ggml_type`.
    pub kind: u32,
    /// From the start of the file.
    pub offset: u64,
}

impl Header {
    pub fn read(file: impl Read) -> Result<Header, String> {
        let mut reader = Reader { bytes: file.take(LARGEST), values_left: MOST_VALUES };
        require!(&reader.next()? == b"GGUF", "it is not a GGUF file");
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                return Err("it is big-endian, and only little-endian GGUF is supported".into());
            }
            version => {
                return Err(format!("GGUF version {version} is not supported, only 2 and 3"));
            }
        }
        let [tensors, keys] = [reader.u64()?, reader.u64()?];
        require!(
            tensors <= MOST_TENSORS as u64,
            "its header claims {tensors} tensors, and the limit is {MOST_TENSORS}"
        );
        require!(keys <= MOST_KEYS, "its header claims {keys} keys, and the limit is {MOST_KEYS}");

        let mut metadata = Metadata::new();
        for _ in 0..keys {
            let key = reader.text()?;
            let value = reader.value().map_err(|cause| format!("{cause}, at the key {key:?}"))?;
            require!(!metadata.contains_key(&key), "it has the key {key:?} twice");
            metadata.insert(key, value);
        }
        let mut entries = (0..tensors).map(|_| reader.entry()).collect::<Result<Vec<_>, _>>()?;

        let alignment = optional::<u32>(&metadata, "general.alignment")?;
        let alignment = alignment.map_or(USUAL_ALIGNMENT, u64::from);
        require!(alignment.is_power_of_two(), "general.alignment {alignment} is no power of two");
        let start = (LARGEST - reader.bytes.limit()).next_multiple_of(alignment);
        for Entry { name, offset, .. } in &mut entries {
            require!(
                offset.is_multiple_of(alignment),
                "tensor {name:?} does not start at a multiple of {alignment} bytes"
            );
            *offset = offset.saturating_add(start);
        }
        Ok(Header { metadata, entries })
    }
}

struct Reader<R> {
    bytes: Take<R>,
    values_left: u64,
}

impl<R: Read> Reader<R> {
    fn next<const COUNT: usize>(&mut self) -> Result<[u8; COUNT], String> {
        let mut bytes = [0; COUNT];
        match self.bytes.read_exact(&mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.shortage()),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Why there are no more bytes.
    fn shortage(&self) -> String {
        match self.bytes.limit() {
            0 => format!("its header is larger than the limit of {} MiB", LARGEST >> 20),
            _ => "it is cut short within its header".into(),
        }
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.next().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.next().map(u64::from_le_bytes)
    }

    /// llama.cpp does not check for UTF-8, so a stray byte in a description is no error.
    fn text(&mut self) -> Result<String, String> {
        let length = self.u64()?;
        require!(length <= LARGEST, "its header claims a string of {length} bytes");
        let mut bytes = Vec::new();
        (&mut self.bytes).take(length).read_to_end(&mut bytes).map_err(|own| own.to_string())?;
        require!(bytes.len() as u64 == length, "{}", self.shortage());
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn value(&mut self) -> Result<Json, String> {
        let kind = self.u32()?;
        if kind != ARRAY {
            return self.scalar(kind);
        }
        let (kind, count) = (self.u32()?, self.u64()?);
        self.values_left = self.values_left.checked_sub(count).ok_or_else(|| {
            format!("its header claims an array of {count}, past the limit of {MOST_VALUES} values")
        })?;
        (0..count).map(|_| self.scalar(kind)).collect()
    }

    /// A float that is not finite becomes null, which no setting accepts.
    fn scalar(&mut self, kind: u32) -> Result<Json, String> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.next()?).into(),
            1 => i8::from_le_bytes(self.next()?).into(),
            2 => u16::from_le_bytes(self.next()?).into(),
            3 => i16::from_le_bytes(self.next()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.next()?).into(),
            6 => f32::from_le_bytes(self.next()?).into(),
            7 => (self.next()? != [0]).into(),
            8 => self.text()?.into(),
            ARRAY => return Err("arrays of arrays are not supported".into()),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.next()?).into(),
            12 => f64::from_le_bytes(self.next()?).into(),
            _ => return Err(format!("its header has a value of the unknown type {kind}")),
        })
    }

    fn entry(&mut self) -> Result<Entry, String> {
        let name = self.text()?;
        let axes = self.u32()?;
        require!((1..=MOST_AXES).contains(&axes), "tensor {name:?} claims {axes} axes");
        let mut shape = (0..axes).map(|_| self.u64()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.u64()? })
    }
}
