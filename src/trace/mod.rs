//! The tensor language: Rust closures that record a [`Graph`](crate::Graph).

/// Leaves the op under construction with the formatted cause, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)*) => {
        if $condition {
        } else {
            return Err(format!($($cause)*));
        }
    };
}
pub(crate) use require;

mod attention;
mod axes;
mod control;
mod convolution;
mod custom;
mod derivatives;
mod effects;
mod elementwise;
mod grid;
mod group;
mod indexing;
mod layers;
mod linalg;
mod low_rank;
mod mistakes;
mod named;
mod operand;
mod pooling;
mod products;
mod random;
mod reductions;
mod resize;
mod running;
mod scan;
mod searching;
mod special;
mod substitution;
mod tracer;
mod training;
mod value;
mod views;
mod vmap;
mod wgsl;
mod windows;

pub use attention::Attention;
pub use axes::{Axes, Keep};
pub use control::Steps;
pub use convolution::Conv;
pub(crate) use derivatives::reached;
pub use derivatives::{grad, hvp, jacobian, jacobian_forward, jvp, vjp};
pub use grid::Grid;
pub use group::Group;
pub use indexing::Combine;
pub(crate) use low_rank::{Adapted, LowRank, Reading, summed_axis, takes_rows, viewed};
pub use named::Named;
pub use operand::Operand;
pub use pooling::Pool;
pub use resize::Interpolation;
pub use tracer::{Tracer, trace};
pub(crate) use training::RANDOM_STATE;
pub use value::Value;
pub use wgsl::{Wgsl, WgslConstant};

#[cfg(feature = "onnx")]
pub(crate) use {resize::Filter, value::position};
