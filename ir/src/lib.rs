//! Gradloom's intermediate representation and the interpreter that defines it.
//!
//! This crate is internal: depend on `gradloom`, which re-exports what it promises to keep.

mod array;
mod attention;
mod band;
mod body;
mod builder;
mod composite;
mod contraction;
mod control;
mod defined;
mod delta;
mod dtype;
mod elementwise;
pub mod envelope;
mod expr;
pub mod format;
mod formula;
mod fourier;
mod graph;
mod infer;
pub mod interpreter;
mod linalg;
mod matrix;
mod numerics;
mod op;
mod quantised;
mod results;
mod scalar;
mod strip;
pub mod text;
mod types;

pub use array::Array;
pub use attention::{Attention, AttentionPart};
pub use band::Band;
pub use body::Body;
pub use builder::{Builder, Context};
pub use composite::Composite;
pub use contraction::{Contraction, Labels};
pub use control::{Control, MAX_STEPS, Scan};
pub use defined::{Defined, OwnShader};
pub use delta::Delta;
pub use dtype::DType;
pub use elementwise::{Binary, Compare, Elementwise, Reduction, Unary};
pub use expr::Expr;
pub use format::{Format, Offset};
pub use formula::Formula;
pub use fourier::{Fourier, unit_root};
pub use graph::{Error, Graph, Id, Node, Origin, Output, Port};
pub use linalg::{Linalg, Real, Reflectors};
pub use numerics::{Numerics, ParseNumericsError};
pub use op::{Edge, Mode, Op, Span, Window};
pub use quantised::Quantised;
pub use scalar::Scalar;
pub use types::{Axes, MAX_RANK, Shape, Type, inverse, strides, total_bytes};
