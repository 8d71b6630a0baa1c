//! ONNX import, on models that the tests write.

pub mod data;
mod files;
mod graphs;
mod indices;
mod loops;
pub mod model;
mod operators;
mod runtime;
mod sequences;
