//! What goes into a generator, and what comes out.

use crate::sharing::Pattern;
use crate::{Effort, Target, Varying};
use gradloom_ir::Graph;
use naga::valid::{ValidationFlags, Validator};

/// A fused region to generate kernels for.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// The work. Its inputs and outputs go by position.
    pub region: &'a Graph,
    /// Whether a line's first elements may be far smaller than its greatest. It affects only speed.
    pub has_outliers: bool,
    /// The device.
    pub target: &'a Target,
    /// Pairs of an input and the output that overwrites it. The input is read only where the output
    /// is written.
    pub in_place: &'a [(usize, usize)],
    /// Which of the family's [`Lowered::choices`] to take. The first is the default.
    pub choice: usize,
    /// Which lengths vary, if its shaders are to serve other shapes too.
    pub varying: Option<&'a Varying>,
}

/// The kernels that compute a region, in order.
#[derive(Clone, Debug, Default)]
pub struct Lowered {
    /// The dispatches.
    pub kernels: Vec<Kernel>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<usize>,
    /// How many ways the family has to compute this region.
    pub choices: usize,
}

impl Lowered {
    /// Has naga validate each shader, as wgpu will when it compiles them.
    pub fn validate(&self, target: &Target) -> Result<(), Refusal> {
        for Kernel { wgsl, .. } in &self.kernels {
            let module = naga::front::wgsl::parse_str(wgsl)
                .map_err(|error| Refusal::Invalid(error.emit_to_string(wgsl)))?;
            Validator::new(ValidationFlags::all(), target.capabilities())
                .validate(&module)
                .map_err(|error| Refusal::Invalid(error.emit_to_string(wgsl)))?;
        }
        Ok(())
    }
}

/// A shader with all that a dispatch of it needs. Its entry point is `main`.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What it does, in a word or two.
    pub name: &'static str,
    /// The source.
    pub wgsl: String,
    /// Whether a family wrote it, and so keeps its positions in range. If not, a user did.
    pub is_generated: bool,
    /// The storage buffers of group 0, in order. Each must be padded to 16 bytes.
    pub bindings: Vec<Binding>,
    /// The words of the uniform buffer that is bound after those. Without any, there is none.
    pub sizes: Vec<u32>,
    /// Workgroups along x and y.
    pub grid: [u32; 2],
    /// The workgroups along x in each of its [parts](Kernel::parts), if it has any.
    pub part_width: Option<u32>,
    /// What a dispatch of it does.
    pub effort: Effort,
    /// What [`Templates`](crate::Templates) need to give it a source that other shapes have too.
    pub(crate) pattern: Option<Pattern>,
}

/// One storage buffer of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// Which buffer.
    pub slot: Slot,
    /// Whether it is bound for writing too.
    pub writes: bool,
}

/// A buffer of a region, by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Slot {
    Input(usize),
    Output(usize),
    Scratch(usize),
}

/// Why a family has no kernels for a region.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// The region is outside what the family or the target can do.
    #[error("{0}")]
    Unsupported(String),
    /// The generator is at fault.
    #[error("the generated shader is invalid: {0}")]
    Invalid(String),
}

/// Refuses the region unless a condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Refusal::Unsupported(format!($($reason)+)));
        }
    };
}
pub(crate) use require;
