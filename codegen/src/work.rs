//! A region on its way to kernels: what all families share, from the launch to the source.

use crate::evaluate::{Evaluator, move_floats_as_words};
use crate::kernel::require;
use crate::shader::{Index, Length, Shader, Source, Strided};
use crate::sharing::Forecast;
use crate::{Job, Kernel, Lowered, Refusal, Slot, Target, Varying};
use gradloom_ir::{Composite, DType, Graph, Id, Node, Shape};
use std::cell::RefCell;

/// The threads in a workgroup that every device allows.
pub const THREADS: usize = 256;
/// Four warps, one for each scheduler of a core.
pub const SMALLEST_WORKGROUP: usize = 128;
/// The workgroups that WebGPU allows along one axis of a grid.
const GRID_LIMIT: usize = 65_535;
/// Some drivers silently end a thread's loops after 65,535 trips in all.
const MOST_TRIPS: usize = 60_000;
/// How many steps [`Work::spread`] takes. One step could fall inside a broadcast or a packed word.
pub const PROBED_STEPS: usize = 8;
/// Where along the positions it takes them. Steps that pass from one image or row to the next say
/// little, so it takes the median of three. They are far from simple fractions, where those end.
const PROBED_SHARES: [f64; 3] = [0.382, 0.447, 0.618];

/// A region, and the kernels that have been generated for it so far.
pub struct Work<'a> {
    pub job: Job<'a>,
    /// The region in primitives, but for the composites that the family computes itself.
    pub graph: Graph,
    /// Whether its kernels get their source. An estimate needs none, and is quicker without.
    pub is_printed: bool,
    /// Whether its shaders are [exact](Shader::is_exact).
    pub is_exact: bool,
    lowered: RefCell<Lowered>,
}

/// The size of a dispatch.
pub struct Launch {
    pub name: &'static str,
    /// How the work is shared out, for the header.
    pub summary: String,
    pub groups: usize,
    pub threads: usize,
}

/// A device's tensor cores, which WGSL exposes as cooperative matrices.
#[derive(Clone, Copy, PartialEq)]
pub struct MatrixUnits {
    /// The edge of a fragment: the square matrix that one instruction multiplies.
    pub side: usize,
    /// The threads of the subgroup (warp) that holds a fragment.
    pub subgroup: usize,
}

impl<'a> Work<'a> {
    pub fn new(job: Job<'a>, keep: impl Fn(&Composite) -> bool) -> Result<Work<'a>, Refusal> {
        let graph =
            job.region.decomposed(keep).map_err(|error| Refusal::Invalid(error.to_string()))?;
        require!(graph.nodes.iter().all(|node| node.ty.dtype != DType::F64), "WGSL has no f64");
        let stored = graph
            .inputs()
            .map(|(id, ..)| id)
            .chain(graph.outputs.iter().map(|output| output.value));
        if let Some(ty) =
            stored.map(|id| &graph[id].ty).find(|ty| ty.bytes() > job.target.binding_bytes)
        {
            return Err(Refusal::Unsupported(format!("{ty} is larger than one binding")));
        }
        let graph = move_floats_as_words(graph);
        let lowered = RefCell::new(Lowered { choices: 1, ..Lowered::default() });
        Ok(Work { job, graph, is_printed: true, is_exact: false, lowered })
    }

    pub fn finish(self) -> Lowered {
        self.lowered.into_inner()
    }

    /// The first op that is more than a map.
    pub fn anchor(&self) -> Result<(Id, &Node), Refusal> {
        self.graph.anchor().ok_or_else(|| Refusal::Unsupported("the region is only a map".into()))
    }

    pub fn cores(&self) -> usize {
        self.job.target.profile.cores
    }

    /// Workgroups that keep the device busy.
    pub fn enough_groups(&self) -> usize {
        self.job.target.profile.enough_groups()
    }

    /// Into how many parts sums may be cut only to fill the device, if each stores so many `elements`.
    /// They may have twice the elements of the region's inputs.
    pub fn affordable_parts(&self, elements: usize) -> usize {
        /// So many sums take a mebibyte, which no plan misses.
        const FREE: usize = 1 << 18;
        let inputs: usize = self.graph.inputs().map(|(.., ty)| ty.elements()).sum();
        (inputs.saturating_mul(2).max(FREE) / elements).max(1)
    }

    /// Threads that keep the device busy.
    pub fn enough_threads(&self) -> usize {
        self.enough_groups() * THREADS
    }

    pub fn matrix_units(&self) -> Result<MatrixUnits, Refusal> {
        match (self.job.target.matrix, self.job.target.subgroup) {
            (Some(side), Some(subgroup)) => Ok(MatrixUnits { side, subgroup }),
            _ => Err(Refusal::Unsupported("the device has no matrix units".into())),
        }
    }

    /// The length of some axes together, such as a product's rows, which costs little to guard. It
    /// varies if one of them may.
    pub fn outer_length(
        &self,
        name: &'static str,
        axes: impl IntoIterator<Item = usize>,
    ) -> Length {
        self.length(name, axes, Varying::may_vary)
    }

    /// The same for axes along which a kernel loads vectors or unrolls. It varies only if one must.
    pub fn inner_length(
        &self,
        name: &'static str,
        axes: impl IntoIterator<Item = usize>,
    ) -> Length {
        self.length(name, axes, Varying::must_vary)
    }

    /// How many items a kernel has, such as elements or rows. It varies if any length does.
    pub fn item_count(&self, name: &'static str, count: usize) -> Length {
        self.length(name, [count], |_, _| true)
    }

    fn length(
        &self,
        name: &'static str,
        axes: impl IntoIterator<Item = usize>,
        varies: fn(&Varying, usize) -> bool,
    ) -> Length {
        let axes = Shape::from_iter(axes);
        let length = axes.iter().product();
        match self.job.varying {
            Some(varying) if axes.iter().any(|&axis| varies(varying, axis)) => {
                Length::varying(name, length)
            }
            _ => length.into(),
        }
    }

    /// How many elements of the largest input are usually crossed by [`PROBED_STEPS`] steps among
    /// `length` positions of a node. It is `usize::MAX` if they cross none, or if data decides.
    ///
    /// For coalesced loads, neighbouring threads should take the direction in which this is least.
    pub fn spread(
        &self,
        id: Id,
        length: usize,
        position: impl for<'s> Fn(Index<'s>) -> Index<'s>,
    ) -> usize {
        let steps = PROBED_STEPS.min(length.saturating_sub(1));
        let offset_read = |step: usize| {
            let shader = Shader::default();
            let values = Evaluator::new(&shader, &self.graph, self.job);
            values.value(id, position(shader.index(step)));
            values.largest_read().and_then(Index::constant)
        };
        let mut spreads = PROBED_SHARES.map(|share| {
            let start = ((length - steps) as f64 * share) as usize / PROBED_STEPS * PROBED_STEPS;
            match (offset_read(start), offset_read(start + steps)) {
                (Some(from), Some(to)) if from != to => from.abs_diff(to) * PROBED_STEPS / steps,
                _ => usize::MAX,
            }
        });
        spreads.sort_unstable();
        spreads[spreads.len() / 2]
    }

    /// Whether neighbours along `first` of the node's axes lie closer in memory than those along
    /// `second`.
    ///
    /// Each is tried through the middle of the other, away from any padding.
    pub fn runs_along(&self, id: Id, first: &Strided, second: &Strided) -> bool {
        let spread = |own: &Strided, other: &Strided| {
            self.spread(id, own.length(), |at| own.offset(at) + other.middle())
        };
        spread(first, second) < spread(second, first)
    }

    /// The job's choice among `candidates`, of which the first is the default.
    pub fn choose<T: PartialEq>(
        &self,
        candidates: impl IntoIterator<Item = T>,
    ) -> Result<T, Refusal> {
        let mut distinct = Vec::new();
        for candidate in candidates {
            if !distinct.contains(&candidate) {
                distinct.push(candidate);
            }
        }
        self.lowered.borrow_mut().choices = distinct.len();
        require!(
            self.job.choice < distinct.len(),
            "it needs a tiling that fits the device's threads, workgroup memory and bindings, and \
             has none"
        );
        Ok(distinct.swap_remove(self.job.choice))
    }

    /// A new buffer that passes values from one kernel of the region to another.
    pub fn scratch(&self, dtype: DType, elements: usize) -> Result<Slot, Refusal> {
        let bytes = elements * dtype.size();
        require!(
            bytes <= self.scratch_limit(),
            "it needs {bytes} bytes of scratch, and one binding holds {}",
            self.scratch_limit()
        );
        let scratch = &mut self.lowered.borrow_mut().scratch;
        scratch.push(bytes);
        Ok(Slot::Scratch(scratch.len() - 1))
    }

    /// The most bytes in a scratch buffer. A target may ask for smaller tensors than any device
    /// needs.
    pub fn scratch_limit(&self) -> usize {
        self.job.target.binding_bytes.max(Target::WEBGPU.binding_bytes)
    }

    /// Adds a kernel, which `body` builds from the numbers of the workgroup and of the thread in
    /// it.
    pub fn kernel(
        &self,
        launch: Launch,
        body: impl for<'s> FnOnce(&Evaluator<'s>, Index<'s>, Index<'s>),
    ) -> Result<(), Refusal> {
        let Launch { name, summary, groups, threads } = launch;
        if groups == 0 {
            return Ok(());
        }
        let target = self.job.target;
        let height = groups.div_ceil(GRID_LIMIT);
        let grid = [groups.div_ceil(height), height];
        require!(
            height <= GRID_LIMIT,
            "it needs {groups} workgroups, and a grid holds {GRID_LIMIT} by {GRID_LIMIT}"
        );

        let shader = if self.is_printed { Shader::default() } else { Shader::sketch() };
        let shader = shader.exact_if(self.is_exact);
        // A shader that is shared reads its workgroup's number even if this shape has only one.
        let least = if self.job.varying.is_some() { 2 } else { 1 };
        let [x, y] = shader.workgroup([grid[0].max(least), height]);
        body(
            &Evaluator::new(&shader, &self.graph, self.job),
            shader.only_below("group", y * grid[0] + x, groups.max(least)),
            shader.thread(threads),
        );

        let bindings = shader.bindings();
        let bytes = shader.workgroup_bytes();
        require!(
            bindings.len() <= target.storage_buffers,
            "it needs {} storage buffers, and the device allows {}",
            bindings.len(),
            target.storage_buffers
        );
        require!(
            bytes <= target.workgroup_bytes,
            "it needs {bytes} bytes of workgroup memory, and the device has {}",
            target.workgroup_bytes
        );
        require!(
            shader.trips() <= MOST_TRIPS || target.has_long_loops,
            "one thread would loop {} times, and the device is trusted with {MOST_TRIPS}",
            shader.trips()
        );
        let mut source = Source::default();
        if self.is_printed {
            let region: String =
                self.job.region.to_string().lines().flat_map(|line| ["\n  ", line]).collect();
            let header = format!("{name}: {summary}.\n{region}");
            source = shader.print(&header, threads, target, Forecast::of(self.job))?;
        }
        let Source { wgsl, sizes, pattern } = source;
        self.push(Kernel {
            name,
            wgsl,
            is_generated: true,
            bindings,
            sizes,
            grid: grid.map(|count| count as u32),
            part_width: None,
            effort: shader.effort(grid, threads),
            pattern,
        });
        Ok(())
    }

    /// Adds a kernel that is ready.
    pub fn push(&self, kernel: Kernel) {
        self.lowered.borrow_mut().kernels.push(kernel);
    }

    /// Adds a kernel with one thread for each of `count` positions, and no cooperation between
    /// them.
    pub fn kernel_for_each(
        &self,
        name: &'static str,
        summary: String,
        count: usize,
        body: impl for<'s> FnOnce(&Evaluator<'s>, Index<'s>),
    ) -> Result<(), Refusal> {
        let launch = Launch { name, summary, groups: count.div_ceil(THREADS), threads: THREADS };
        let count = self.item_count("items", count);
        self.kernel(launch, |values, group, thread| {
            body(values, values.shader.only_below("item", group * THREADS + thread, count));
        })
    }
}
