//! An autodiff compiler that runs tensor programs on any GPU through WGSL.

mod backend;
mod device;
mod error;
pub mod files;
mod function;
mod graph;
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
mod tensor;
mod trace;
mod tune;

#[doc(hidden)]
pub use backend::gpu::Fault;
pub use device::{Backend, Counters, Device, DeviceBuilder, Limits};
pub use error::{Error, Result};
pub use function::{Arguments, Function};
pub use gradloom_ir::{DType, Numerics};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use parameter::Parameter;
pub use plan::{Declined, Kernel, Plan, Processor, Target};
#[doc(hidden)]
pub use plan::{Estimate, Load};
pub use program::{Outputs, Program};
pub use report::{Check, Difference, Finding, Profile};
pub use tensor::{Element, Tensor};
pub use trace::*;
/// The version of wgpu whose devices and buffers Gradloom can share.
#[cfg(feature = "wgpu-31")]
pub use wgpu;

/// The manual's examples are compiled and run as tests.
#[cfg(all(doctest, feature = "onnx"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/running.md")]
    struct Running;
    #[doc = include_str!("../docs/shaders.md")]
    struct Shaders;
    #[doc = include_str!("../docs/ops.md")]
    struct Ops;
    #[doc = include_str!("../docs/transforms.md")]
    struct Transforms;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[cfg(all(feature = "hub", feature = "tokenizers"))]
    #[doc = include_str!("../docs/models.md")]
    struct Models;
    #[doc = include_str!("../docs/onnx.md")]
    struct Onnx;
    #[doc = include_str!("../docs/stablehlo.md")]
    struct StableHlo;
    #[doc = include_str!("../docs/browser.md")]
    struct Browser;
}
