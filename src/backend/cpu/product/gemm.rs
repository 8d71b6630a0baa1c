//! GEMM with packed panels, for products with many rows.
//!
//! ```text
//! for each task (a rectangle of the result), in parallel:
//!     for each chunk of the depth:
//!         pack the chunk of the task's columns into panels, which stay in the L2 cache
//!         for each group of rows, and each block of the chunk:
//!             multiply them with the register-tiled microkernel (`tile`),
//!                 which meanwhile prefetches what the next steps will read and write
//!         after the last chunk, run the epilogue on each group's sums
//! ```
//!
//! The loops are those of Goto and van de Geijn (2008). Blocks of the depth are summed in the
//! interpreter's order, so a product has the reference's bits, except in any [`leftover`]
//! columns.

use super::leftover::{self, Leftover};
use super::matrix::Patch;
use super::pack::Pack;
use super::tasks::{Bounds, Tasks};
use super::tile::{Multiply, PanelWidth, STEPS_PER_TURN, TILE_ROWS, WIDEST_PANEL};
use super::{GROUP, Matrix, Part, Product};
use crate::backend::cpu::memory::{Buffer, LINE, Memory, carve, carved};
use crate::backend::cpu::prefetch::{CACHED_ELEMENTS, Wishes};
use crate::backend::cpu::reduce::{merged_levels, stack_height};
use crate::backend::cpu::stage::{Crew, Stage, pieces};
use crate::backend::cpu::vector::MOST_LANES;
use gradloom_ir::DType;
use gradloom_ir::interpreter::order::BLOCK;
use std::ops::Range;

/// The most bytes of the right operand that are packed at once. The L2 cache also has to hold what
/// is prefetched for the next time.
const PACKED_BYTES: usize = 256 << 10;
/// The most columns of a task.
const WIDTH: usize = 256;
/// The most rows whose sums wait while the next chunk is packed.
const WAITING_ROWS: usize = 8 * GROUP;
/// The distance between staged rows. The extra line keeps them out of each other's cache sets.
const STAGED_PITCH: usize = BLOCK + LINE / 4;

pub struct Gemm {
    product: Product,
    /// The columns of one tile of sums.
    panel: usize,
    tasks: Tasks,
    /// The columns before any [`leftover`] ones.
    tiled_columns: usize,
    /// The depth that is packed at once.
    chunk: usize,
    /// The bytes of each part of [`Workspace`].
    parts: [usize; 6],
}

/// A thread's scratch memory.
struct Workspace<'w> {
    packed: &'w mut [u8],
    staged: &'w mut [u8],
    /// A block of an operand whose padding is made on demand.
    unpacked: &'w mut [u8],
    /// A stack of sums for each group that waits.
    stacks: &'w mut [u8],
    wishes: Wishes<'w>,
    epilogue: &'w mut [u8],
}

/// Where a thread is in its loops.
struct Progress<'p> {
    task: &'p Part,
    /// The task that it is likely to take next.
    next: Option<&'p Part>,
    chunk: &'p Range<usize>,
    /// The position of the group among the task's.
    group: usize,
    block: &'p Range<usize>,
}

impl Gemm {
    pub fn new(product: Product) -> Gemm {
        let [batches, rows, columns, depth] = product.sizes();
        let size = product.dtype().size();
        let panel = product.setting.simd.dispatch(product.dtype(), PanelWidth);
        let most_columns = columns.next_multiple_of(MOST_LANES).min(WIDTH);
        let pitch = most_columns.next_multiple_of(WIDEST_PANEL);
        let blocks = match rows {
            // One group uses each packed block only once, so there is no point in keeping more.
            ..=GROUP => 1,
            _ => (PACKED_BYTES / (BLOCK * pitch * size)).max(1),
        };
        let chunk = depth.min(blocks * BLOCK);
        let most_rows = if chunk < depth { rows.min(WAITING_ROWS) } else { rows };
        let packs_rows = !product.left.is_ready();
        let bounds = Bounds { batches, rows, columns, most_rows, most_columns, packs_rows };

        let groups = if chunk < depth { most_rows.div_ceil(GROUP) } else { 1 };
        let unpacked = |matrix: &Matrix, lines: usize| match matrix.buffer {
            Buffer::Padded(_) => lines * depth.min(BLOCK) * size,
            _ => 0,
        };
        let parts = [
            chunk * pitch * size,
            if packs_rows { rows.min(GROUP) * STAGED_PITCH * size } else { 0 },
            unpacked(&product.left, GROUP).max(unpacked(&product.right, most_columns)),
            groups * stack_height(depth.div_ceil(BLOCK)) * rows.min(GROUP) * most_columns * size,
            Wishes::BYTES,
            product.epilogue.scratch_bytes(),
        ];
        let tasks = Tasks::new(bounds, product.setting.threads);
        let ragged = columns % MOST_LANES;
        let may_regroup = !product.setting.is_exact && product.dtype() == DType::F32;
        let has_leftover =
            may_regroup && ragged <= leftover::MOST_COLUMNS && depth >= leftover::LEAST_DEPTH;
        let tiled_columns = if has_leftover { columns - ragged } else { columns };
        Gemm { product, panel, tasks, tiled_columns, chunk, parts }
    }

    /// Computes `task`. The same thread is likely to take `next` after it.
    fn compute(&self, task: &Part, next: Option<&Part>, memory: &Memory<'_>, scratch: &mut [u8]) {
        let product = &self.product;
        let depth = product.left.depth.elements();
        let dtype = product.dtype();
        let [packed, staged, unpacked, stacks, wishes, epilogue] = carve(scratch, self.parts);
        let wishes = Wishes::new(wishes);
        let mut own = Workspace { packed, staged, unpacked, stacks, wishes, epilogue };
        let columns = task.columns.len();
        let tiled = task.columns.end.min(self.tiled_columns) - task.columns.start;
        let pitch = columns.next_multiple_of(MOST_LANES);
        let block_bytes = BLOCK * columns.next_multiple_of(self.panel) * dtype.size();
        let blocks = depth.div_ceil(BLOCK);
        let stack_bytes =
            stack_height(blocks) * product.left.lines.elements().min(GROUP) * pitch * dtype.size();
        let mut starts = [0; GROUP];
        for chunk in pieces(0..depth, self.chunk) {
            for (which, block) in pieces(chunk.clone(), BLOCK).enumerate() {
                let patch = Patch { batch: task.batch, lines: task.columns.clone(), depth: block };
                self.pack_columns(&patch, memory, which * block_bytes, &mut own);
            }
            for (group, rows) in pieces(task.rows.clone(), GROUP).enumerate() {
                let stack = if self.chunk < depth { group * stack_bytes } else { 0 };
                let part = Part { batch: task.batch, rows, columns: task.columns.clone() };
                for (which, block) in pieces(chunk.clone(), BLOCK).enumerate() {
                    let progress = Progress { task, next, chunk: &chunk, group, block: &block };
                    self.look_ahead(&progress, memory, &mut own.wishes);
                    let patch = Patch { batch: task.batch, lines: part.rows.clone(), depth: block };
                    let left = self.rows(&patch, memory, own.staged, own.unpacked, &mut starts);
                    let tiles = part.rows.len().div_ceil(TILE_ROWS) * tiled.div_ceil(self.panel);
                    let turns = tiles.max(1) * patch.depth.len().div_ceil(STEPS_PER_TURN);
                    let mut job = Multiply {
                        left,
                        starts: &starts[..part.rows.len()],
                        right: &own.packed[which * block_bytes..],
                        depth: patch.depth.len(),
                        columns: tiled,
                        sums: &mut own.stacks[stack..],
                        pitch,
                        levels: merged_levels(patch.depth.start / BLOCK, blocks),
                        ahead: own.wishes.spread(turns),
                    };
                    for column in tiled..columns {
                        product.setting.simd.in_floats(Leftover { block: &mut job, column });
                    }
                    product.setting.simd.dispatch(dtype, job);
                }
                if chunk.end == depth {
                    let sums = (&own.stacks[stack..], pitch * dtype.size());
                    // SAFETY: each task has a part of its own.
                    unsafe { product.finish(&part, sums, memory, own.epilogue) };
                }
            }
        }
    }

    /// Lists what to prefetch during one block of one group: the next block of rows, what the
    /// group's epilogue reads and writes, and a share of the columns that are packed next.
    fn look_ahead(&self, progress: &Progress<'_>, memory: &Memory<'_>, wishes: &mut Wishes<'_>) {
        let &Progress { task, next, chunk, group, block } = progress;
        let product = &self.product;
        let depth = product.left.depth.elements();
        let rows_of = |task: &Part, group: usize| {
            let start = task.rows.start + group * GROUP;
            start..task.rows.end.min(start + GROUP)
        };
        let groups = task.rows.len().div_ceil(GROUP);
        // The next chunk's task, and where in the depth it starts.
        let upcoming =
            if chunk.end < depth { Some((task, chunk.end)) } else { next.map(|next| (next, 0)) };

        let later_rows = if block.end < chunk.end {
            Some((task, group, block.end))
        } else if group + 1 < groups {
            Some((task, group + 1, chunk.start))
        } else {
            upcoming.map(|(task, start)| (task, 0, start))
        };
        if let Some((task, group, start)) = later_rows {
            let depth = start..depth.min(start + BLOCK);
            let patch = Patch { batch: task.batch, lines: rows_of(task, group), depth };
            product.left.wish_for(&patch, [0, 1], memory, wishes);
        }
        if block.end == depth && product.elements() >= CACHED_ELEMENTS {
            let part = Part {
                batch: task.batch,
                rows: rows_of(task, group),
                columns: task.columns.clone(),
            };
            let mut table = [0; GROUP];
            product.epilogue.wish_for(
                product.starts(&part, &mut table),
                part.columns.len(),
                memory,
                wishes,
            );
        }
        if let Some((task, start)) = upcoming {
            let depth = start..depth.min(start + self.chunk);
            let patch = Patch { batch: task.batch, lines: task.columns.clone(), depth };
            let blocks = chunk.len().div_ceil(BLOCK);
            let share = group * blocks + (block.start - chunk.start) / BLOCK;
            product.right.wish_for(&patch, [share, groups * blocks], memory, wishes);
        }
    }

    /// Lays out a block of columns as panels, each with its columns side by side, from byte `place`
    /// of the packed ones.
    fn pack_columns(
        &self,
        patch: &Patch,
        memory: &Memory<'_>,
        place: usize,
        own: &mut Workspace<'_>,
    ) {
        let mut tables = [[0; BLOCK]; 2];
        let right = &self.product.right;
        let (source, start) =
            right.locate(patch, self.product.setting.simd, memory, own.unpacked, &mut tables);
        let minors = &tables[0][..patch.lines.len()];
        let majors = &tables[1][..patch.depth.len()];
        let target = &mut own.packed[place..];
        let job = Pack { source, start, majors, minors, target, panel: self.panel };
        self.product.setting.simd.dispatch(right.dtype, job);
    }

    /// A block of a group's rows, in place or staged. `starts` gets the offset of each.
    fn rows<'m>(
        &'m self,
        patch: &Patch,
        memory: &'m Memory<'_>,
        staged: &'m mut [u8],
        unpacked: &mut [u8],
        starts: &mut [isize; GROUP],
    ) -> &'m [u8] {
        let left = &self.product.left;
        if left.is_ready() {
            let start = left.batch.offset(patch.batch) + left.depth.offset(patch.depth.start);
            left.lines.offsets(patch.lines.clone(), starts);
            starts[..patch.lines.len()].iter_mut().for_each(|offset| *offset += start);
            return memory.read(&left.buffer);
        }
        let mut tables = [[0; BLOCK]; 2];
        let (source, start) =
            left.locate(patch, self.product.setting.simd, memory, unpacked, &mut tables);
        let majors = &tables[0][..patch.lines.len()];
        let minors = &tables[1][..patch.depth.len()];
        let job = Pack { source, start, majors, minors, target: staged, panel: STAGED_PITCH };
        self.product.setting.simd.dispatch(left.dtype, job);
        *starts = std::array::from_fn(|row| (row * STAGED_PITCH) as isize);
        staged
    }
}

impl Stage for Gemm {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts)
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let tasks = self.tasks;
        let count = tasks.count();
        crew.share(count, &|task, scratch| {
            let next = (task + 1 < count).then(|| tasks.part(task + 1));
            self.compute(&tasks.part(task), next.as_ref(), memory, scratch);
        });
    }
}
