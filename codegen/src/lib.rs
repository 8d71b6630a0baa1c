//! Gradloom's shader generators: fused regions in, validated WGSL out.
//!
//! A [`Family`] lays out threads and loops in the kernel IR (`shader`), and asks the evaluator
//! (`evaluate`) for each operand and output. So every family takes any prologue and epilogue.
//!
//! This crate is internal: depend on `gradloom`, which re-exports what it promises to keep.

mod evaluate;
mod families;
mod kernel;
mod shader;
pub mod stablehlo;
mod target;
mod work;

pub use families::{Family, suits_delta, suits_flash};
pub use kernel::{Binding, Job, Kernel, Lowered, Refusal, Slot};
pub use target::Target;
