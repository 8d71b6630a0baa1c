//! Gradloom's graph-to-graph passes.
//!
//! This crate is internal: depend on `gradloom`, which re-exports what it promises to keep.

pub mod autodiff;
pub mod control;
pub mod cut;
pub mod effects;
pub mod expand;
pub mod fuse;
pub mod indexing;
pub mod liveness;
pub mod partition;
pub mod positions;
pub mod prepare;
pub mod rewrite;
mod slabs;
mod sweep;
pub mod windows;
