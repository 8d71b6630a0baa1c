//! One step of a plan.

use super::chain::{Engine, Link};
use super::cost;
use super::in_place::{Overwrite, pairs};
use super::rebase;
use crate::backend::cpu::Routine;
use gradloom_codegen::{self as codegen, Job, Lowered};
use gradloom_ir::{Composite, Id, Op};
use gradloom_passes::partition::Region;
use indexmap::IndexSet;
use std::fmt;
use std::sync::Arc;

/// A fused part of a graph, and the link of the chain that computes it.
#[derive(Clone)]
pub struct Kernel {
    pub(crate) region: Region,
    pub(crate) link: &'static Link,
    pub(crate) code: Code,
    pub(super) declined: Vec<Declined>,
    pub(crate) overwrites: Vec<Overwrite>,
}

/// What a link has made of a region. Equal regions share it.
#[derive(Clone)]
pub(crate) enum Code {
    Shaders(Arc<Lowered>),
    Routine(Arc<Routine>),
    Interpreter,
}

/// Where a kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Processor {
    /// Shaders on the GPU.
    Gpu,
    /// SIMD code on the host's threads.
    Cpu,
    /// The reference interpreter.
    Reference,
}

/// A link that passed a kernel on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declined {
    pub(super) link: &'static str,
    pub(super) reason: String,
}

impl Kernel {
    /// The old and the new value, if it is a routine that works in place.
    pub(crate) fn host_overwrite(&self) -> Option<(Id, Id)> {
        let Code::Routine(routine) = &self.code else { return None };
        Some((self.region.inputs[routine.overwritten()?], self.region.outputs[0]))
    }

    /// The ops that it fuses and the type of its first result, such as `dense+add f32[128, 64]`.
    pub fn name(&self) -> String {
        const SHOWN: usize = 6;
        let graph = &self.region.graph;
        let is_work = |op: &Op| {
            !op.is_view()
                && !op.is_stored()
                && !op.has_results()
                && !matches!(op, Op::Fill(..) | Op::Iota(_) | Op::Barrier)
        };
        let (scan, step) = match graph.as_strip() {
            Some((_, body)) => (Some("scan"), &**body),
            None => (None, graph),
        };
        let work = step.nodes.iter().filter(|node| is_work(&node.op)).map(|node| match &node.op {
            Op::Composite(Composite::Defined(op)) => &op.name,
            _ => step.name_of(node),
        });
        let ops: IndexSet<&str> = scan.into_iter().chain(work).collect();
        let shown = if ops.is_empty() {
            "copy".into()
        } else {
            Vec::from_iter(ops.iter().copied().take(SHOWN)).join("+")
        };
        format!(
            "{shown}{} {}",
            if ops.len() > SHOWN { "+..." } else { "" },
            graph[graph.outputs[0].value].ty
        )
    }

    /// Where it runs.
    pub fn processor(&self) -> Processor {
        self.link.processor()
    }

    /// The link that accepted it, such as `gpu tiles`.
    pub fn link(&self) -> &str {
        self.link.name
    }

    /// The links that were asked first.
    pub fn declined(&self) -> &[Declined] {
        &self.declined
    }

    /// How many shaders it runs. One that is so long that it runs in parts counts for each.
    pub fn dispatches(&self) -> usize {
        let parts = |shader: &codegen::Kernel| {
            shader.part_width.map_or(1, |width| shader.grid[0].div_ceil(width) as usize)
        };
        self.shaders().iter().map(parts).sum()
    }

    pub(crate) fn flops(&self) -> f64 {
        self.region.graph.total_flops()
    }

    /// The bytes that it reads and writes.
    pub(crate) fn traffic(&self) -> usize {
        let graph = &self.region.graph;
        let all = cost::traffic(&self.region.graph);
        match graph.anchor().map(|(_, node)| (&node.op, &node.args[..], node.ty.bytes())) {
            // In place, it touches only what it updates.
            Some((Op::Scatter(..), &[.., updates], whole)) if !self.overwrites.is_empty() => {
                all.saturating_sub(whole).saturating_sub(whole) + graph[updates].ty.bytes()
            }
            _ => all,
        }
    }

    /// What the cost model expects of it on the GPU that the model is fitted to, in seconds, and
    /// the bytes that the model counts.
    #[cfg(feature = "suite")]
    pub(crate) fn estimate_on_gpu(&self) -> Option<(f64, usize)> {
        let (region, lowered) = (&self.region.graph, self.lowered()?);
        Some((
            cost::gpu::seconds(region, lowered, &codegen::DeviceProfile::LARGE),
            cost::gpu::bytes(region, lowered),
        ))
    }

    /// Flops, with a byte of traffic counted as the flops that take a GPU as long.
    pub(crate) fn weight(&self) -> u64 {
        self.flops() as u64 + 16 * self.traffic() as u64
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.lowered().is_some()
    }

    pub(crate) fn lowered(&self) -> Option<&Lowered> {
        if let Code::Shaders(lowered) = &self.code { Some(lowered) } else { None }
    }

    /// Its shaders in another of their layouts.
    pub(crate) fn lower(&self, target: &codegen::Target, choice: usize) -> Option<Lowered> {
        let Engine::Gpu(family) = self.link.engine else { return None };
        let Region { graph, has_outliers, .. } = &self.region;
        let in_place = &pairs(&self.overwrites);
        let region = &rebase(graph).graph;
        let has_outliers = *has_outliers;
        family.lower(Job { region, has_outliers, target, in_place, choice, varying: None }).ok()
    }

    pub(crate) fn shaders(&self) -> &[codegen::Kernel] {
        self.code.shaders()
    }

    pub(super) fn scratch(&self) -> &[usize] {
        self.lowered().map_or(&[], |lowered| &lowered.scratch)
    }
}

impl Code {
    pub fn shaders(&self) -> &[codegen::Kernel] {
        if let Code::Shaders(lowered) = self { &lowered.kernels } else { &[] }
    }
}

impl Declined {
    /// The link's name.
    pub fn link(&self) -> &str {
        self.link
    }

    /// Why it declined.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.name(), self.link())
    }
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.link, self.reason)
    }
}
