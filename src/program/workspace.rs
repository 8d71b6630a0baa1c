//! The memory that programs keep between runs.

use crate::Tensor;
use crate::backend::cpu::Scratch;
use crate::backend::gpu::IdleFrames;
use crate::backend::spares::Spares;
use crate::sync::lock;
use gradloom_ir::{self as ir, Array, Op};
use std::collections::HashMap;
use std::sync::Mutex;

/// The scratch memory and the constants of one program, or of all those of a
/// [`Function`](crate::Function).
#[derive(Default)]
pub(crate) struct Workspace {
    /// The host's memory that no run is using.
    pub(super) host: Mutex<Vec<HostMemory>>,
    pub(super) gpu: IdleFrames,
    /// Each distinct constant, with any copy of it on the GPU. Rewriting makes the same ones anew
    /// for each plan.
    pub(super) constants: Mutex<HashMap<Array, Tensor>>,
}

/// What one run needs on the host.
#[derive(Default)]
pub(super) struct HostMemory {
    pub spares: Spares<Array>,
    /// The CPU kernels' working memory.
    pub scratch: Scratch,
}

impl Workspace {
    /// Has each constant of `graph` share its memory with any equal one that has been seen before.
    pub fn share_constants(&self, graph: &mut ir::Graph) {
        let mut constants = lock(&self.constants);
        for node in &mut graph.nodes {
            if let Op::Constant(array) = &mut node.op {
                let entry = constants.entry(array.clone());
                *array = entry.key().clone();
                entry.or_insert_with(|| Tensor::host(array.clone()));
            }
        }
    }

    /// Takes off the GPU the constants that no loaded program reads, such as one length's mask.
    pub fn free_idle_constants(&self) {
        let mut constants = lock(&self.constants);
        for (array, tensor) in constants.iter_mut().filter(|(_, own)| !own.is_held_elsewhere()) {
            *tensor = Tensor::host(array.clone());
        }
    }

    /// Frees the memory that no run is using.
    pub(super) fn free_scratch(&self) {
        self.gpu.clear();
        lock(&self.host).clear();
    }

    /// Gives back what it holds on the GPU.
    pub(super) fn leave_gpu(&self) {
        self.gpu.clear();
        for (array, tensor) in lock(&self.constants).iter_mut() {
            *tensor = Tensor::host(array.clone());
        }
    }
}
