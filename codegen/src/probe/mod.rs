//! Small shaders that test what the kernels assume of a device, and WGSL does not promise.
//!
//! They are built in the kernel IR, so they reach the driver with the entry point, the guards and
//! the library functions that kernels have. Every operand comes from a buffer, as a driver may
//! compute constants in another way than data.

mod floats;
mod halves;
mod integers;
mod subgroups;

use crate::shader::{Index, Shader};
use crate::{Effort, Kernel, Slot, Target};
use std::fmt;

const INPUT: Slot = Slot::Input(0);
const OUTPUT: Slot = Slot::Output(0);

/// Something that kernels may rely on. It prints as a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Assumption {
    Integers,
    Rounding,
    Guards,
    NonFinite,
    FusedFma,
    ExpOfNan,
    LongLoops,
    F16,
    SubgroupOrder,
    SubgroupSize,
    Matrices,
}

impl fmt::Display for Assumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Assumption::Integers => "integer arithmetic is right",
            Assumption::Rounding => "sums and products round to nearest even",
            Assumption::Guards => "the guards against folding hold",
            Assumption::NonFinite => "NaN and infinity are made, kept and seen",
            Assumption::FusedFma => "fma is fused",
            Assumption::ExpOfNan => "exp keeps a NaN",
            Assumption::LongLoops => "long loops run to their end",
            Assumption::F16 => "f16 is loaded and stored exactly",
            Assumption::SubgroupOrder => "a subgroup is a run of consecutive threads",
            Assumption::SubgroupSize => "subgroups have the expected size",
            Assumption::Matrices => "matrix units give right products",
        })
    }
}

/// What a shader's output says of one assumption: nothing, or the first evidence against it.
type Judge = dyn Fn(Assumption, &[u32]) -> Result<(), String> + Send + Sync;

/// One workgroup's test of some assumptions.
pub struct Probe {
    /// It binds the first input and the first output, or only the output.
    pub kernel: Kernel,
    /// The contents of its input.
    pub input: Vec<u32>,
    /// The length of its output.
    pub output_words: usize,
    /// What it tests.
    pub assumptions: &'static [Assumption],
    judge: Box<Judge>,
}

impl Probe {
    /// Whether `output` bears out one of its assumptions, and if not, the first wrong result.
    pub fn judge(&self, assumption: Assumption, output: &[u32]) -> Result<(), String> {
        (self.judge)(assumption, output)
    }
}

/// One workgroup, whose `body` is built from the thread's number.
fn kernel(
    subject: &str,
    threads: usize,
    target: &Target,
    body: impl for<'s> FnOnce(&'s Shader, Index<'s>),
) -> Kernel {
    let shader = Shader::default();
    body(&shader, shader.thread(threads));
    let source = shader.print(&format!("probe: {subject}."), threads, target, None);
    Kernel {
        name: "probe",
        wgsl: source.expect("a probe's positions are small").wgsl,
        is_generated: true,
        bindings: shader.bindings(),
        sizes: Vec::new(),
        grid: [1, 1],
        effort: Effort::default(),
        part_width: None,
        pattern: None,
    }
}

/// The `number`th of a fixed sequence of well-mixed words: MurmurHash3's finaliser.
fn scrambled(number: usize) -> u32 {
    let mix = |word: u32, shift: u32| word ^ (word >> shift);
    let first = mix(number as u32 + 1, 16).wrapping_mul(0x85eb_ca6b);
    mix(mix(first, 13).wrapping_mul(0xc2b2_ae35), 16)
}
