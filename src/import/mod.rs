//! Models from other tools' files.

#[cfg(feature = "onnx")]
mod onnx;

#[cfg(feature = "onnx")]
pub use onnx::{Dim, Onnx, OnnxFunction};
