//! An autodiff compiler that runs tensor programs on any GPU through WGSL.

pub mod adapters;
mod backend;
mod device;
mod error;
pub mod fft;
pub mod files;
mod function;
mod graph;
mod hash;
pub mod import;
#[cfg(feature = "wgpu-31")]
mod interop;
pub mod models;
pub mod nn;
pub mod optim;
mod parameter;
mod plan;
mod program;
mod report;
#[cfg(feature = "suite")]
#[doc(hidden)]
pub mod suite;
mod sync;
mod tensor;
mod trace;
mod tune;

#[doc(hidden)]
pub use backend::gpu::Fault;
pub use backend::gpu::{Counters, Limits};
pub use device::{Backend, Device, DeviceBuilder};
pub use error::{Error, Result};
pub use function::Function;
#[doc(hidden)]
pub use gradloom_codegen::DeviceProfile;
pub use gradloom_ir::{DType, Numerics, ParseNumericsError};
pub use graph::Graph;
/// From version 2 of the `half` crate.
pub use half::{bf16, f16};
pub use parameter::Parameter;
pub use plan::{Declined, Kernel, Plan, Processor, Target};
#[doc(hidden)]
pub use plan::{Estimate, Load};
pub use program::{Outputs, Program};
pub use report::{Check, Difference, Finding, Profile};
pub use tensor::{Element, Tensor};
pub use trace::{
    Attention, Axes, Combine, Conv, Grid, Group, Interpolation, Keep, Named, Operand, Pool, Steps,
    Tracer, Value, Wgsl, WgslConstant,
};
pub use trace::{grad, hvp, jacobian, jacobian_forward, jvp, trace, vjp};
/// The version of wgpu whose devices and buffers Gradloom can share.
#[cfg(feature = "wgpu-31")]
pub use wgpu;

/// The manual's examples are compiled and run as tests.
#[cfg(all(doctest, feature = "onnx"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/running.md")]
    struct Running;
    #[doc = include_str!("../docs/shapes.md")]
    struct Shapes;
    #[doc = include_str!("../docs/shaders.md")]
    struct Shaders;
    #[doc = include_str!("../docs/ops.md")]
    struct Ops;
    #[doc = include_str!("../docs/transforms.md")]
    struct Transforms;
    #[doc = include_str!("../docs/science.md")]
    struct Science;
    #[doc = include_str!("../docs/loops.md")]
    struct Loops;
    #[doc = include_str!("../docs/assertions.md")]
    struct Assertions;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[cfg(all(feature = "hub", feature = "tokenizers"))]
    #[doc = include_str!("../docs/models.md")]
    struct Models;
    #[cfg(all(feature = "hub", feature = "tokenizers"))]
    #[doc = include_str!("../docs/adapters.md")]
    struct Adapters;
    #[cfg(feature = "hub")]
    #[doc = include_str!("../docs/hub.md")]
    struct Hub;
    #[cfg(all(feature = "hub", feature = "tokenizers"))]
    #[doc = include_str!("../docs/text.md")]
    struct Text;
    #[cfg(all(feature = "hub", feature = "tokenizers"))]
    #[doc = include_str!("../docs/generating.md")]
    struct Generating;
    #[doc = include_str!("../docs/onnx.md")]
    struct Onnx;
    #[doc = include_str!("../docs/stablehlo.md")]
    struct StableHlo;
    #[doc = include_str!("../docs/browser.md")]
    struct Browser;
}
