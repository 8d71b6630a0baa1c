//! Telling a file of another kind from a damaged one, by its first bytes.

use super::UnchangedFile;
use crate::Error;
use std::io::Read;
use std::path::Path;

pub(crate) const SAFETENSORS: &str = "a safetensors file";
pub(crate) const GGUF: &str = "a GGUF file";
pub(crate) const NPY: &str = "a NumPy .npy file";
pub(crate) const ZIP: &str = "a zip archive, as .npz and PyTorch's files are";

/// Where a kind of file has which bytes.
const SIGNATURES: [(usize, &[u8], &str); 11] = [
    (0, b"\x93NUMPY", NPY),
    (0, b"PK\x03\x04", ZIP),
    // The high half of the header's length, and then its JSON.
    (4, b"\0\0\0\0{", SAFETENSORS),
    (0, b"GGUF", GGUF),
    (0, b"\x89HDF", "an HDF5 file"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (4, b"ORTM", "a model in ONNX Runtime's own format"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff\xe0", "a JPEG image"),
    (8, b"WAVE", "a WAV file"),
    (0, b"version https://git-lfs", "a Git LFS pointer, whose contents `git lfs pull` fetches"),
];

/// What the file at `path` starts as, if that is known.
pub(crate) fn kind_of(path: &Path) -> Option<&'static str> {
    /// No signature ends later.
    const HEAD: u64 = 32;
    let mut head = Vec::new();
    if let Ok(file) = UnchangedFile::open(path) {
        let _ = file.take(HEAD).read_to_end(&mut head);
    }
    let has = |at: usize, bytes: &[u8]| head.get(at..at + bytes.len()) == Some(bytes);
    SIGNATURES.iter().find(|(at, bytes, _)| has(*at, bytes)).map(|&(.., kind)| kind)
}

/// `error`, which reading `path` as `expected` gave, unless that is known to be something else.
pub(crate) fn explained(error: Error, path: &Path, expected: &str) -> Error {
    match kind_of(path) {
        Some(kind) if kind != expected => {
            let expected = if expected == ZIP { "an .npz file" } else { expected };
            Error::file(path, format!("it is not {expected}, but {kind}"))
        }
        _ => error,
    }
}
