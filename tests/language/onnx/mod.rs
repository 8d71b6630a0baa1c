//! ONNX import, on models that the tests write.

mod files;
mod graphs;
pub mod model;
mod operators;
