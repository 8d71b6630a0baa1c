//! The tensor language, its transforms, and ONNX import.

mod attention;
mod control;
mod edges;
mod mistakes;
#[cfg(feature = "onnx")]
pub mod onnx;
mod ops;
mod random_keys;
mod recomputation;
mod scans;
pub mod support;
mod table;
mod transforms;
mod watches;
mod windows;
