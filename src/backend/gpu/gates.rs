//! Dispatches whose grids an earlier shader of the run has written, in a buffer of the run's own.

use super::executable::{Argument, Dispatch, Executable};
use super::pipelines::Pipelines;
use super::sizes::Sizes;
use super::{Buffer, Gpu};
use crate::Result;
use gradloom_codegen::{Binding, Kernel as Shader, MOST_GATED};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use wgpu::BufferUsages;

/// The arguments of an indirect dispatch: its workgroups along three axes.
const GRID_BYTES: usize = 3 * size_of::<u32>();

/// Dispatches go by their position in an executable.
#[derive(Default)]
pub(super) struct Gates {
    /// The dispatch of each gate, by the caller's number for it.
    pub by_number: HashMap<usize, usize>,
    /// For each dispatch behind a gate, where its grid lies in the buffer.
    pub offsets: HashMap<usize, usize>,
}

impl Gates {
    /// A buffer for the grids, if there are any. Gates take it in turn.
    pub fn allocate(&self, gpu: &Gpu) -> Result<Option<Buffer>> {
        if self.by_number.is_empty() {
            return Ok(None);
        }
        let usage = BufferUsages::STORAGE | BufferUsages::INDIRECT;
        Ok(Some(Arc::new(gpu.buffer(MOST_GATED * GRID_BYTES, usage)?)))
    }
}

impl Executable {
    /// Has the kernels at `steps` take their grids from `shader`, which reads the buffer `condition`.
    pub fn add_gate(
        &mut self,
        number: usize,
        (shader, condition): (&Shader, usize),
        steps: Range<usize>,
        pipelines: &Pipelines<'_>,
    ) -> Result<()> {
        let gated = self.starts[steps.start]..self.starts[steps.end];
        self.gates.offsets.extend(gated.zip((0..).step_by(GRID_BYTES)));
        self.gates.by_number.insert(number, self.dispatches.len());
        let argument = |&Binding { writes, .. }: &Binding| Argument {
            buffer: if writes { self.grids() } else { condition },
            offset: 0,
            writes,
        };
        let arguments = shader.bindings.iter().map(argument).collect();
        self.dispatches.push(Dispatch {
            pipeline: pipelines.get(shader),
            arguments,
            sizes: Sizes::default().of(&self.gpu, shader)?,
            grid: shader.grid,
        });
        Ok(())
    }

    pub fn has_gate(&self, number: usize) -> bool {
        self.gates.by_number.contains_key(&number)
    }

    /// The position of the buffer for grids, which follows the plan's.
    pub(super) fn grids(&self) -> usize {
        self.needs.len()
    }
}
