//! The order in which a plan's kernels run: once each, or in loops and branches.
//!
//! A plan has one list of kernels, whatever it repeats. A [`Block`] is a stretch of that list which
//! runs any number of times. No kernel knows which pass it is in. Between passes the runtime swaps
//! the buffers of the old and the new state, and moves each [`Window`] to the next row.
//!
//! An outermost loop or branch is a [`Nest`]. All its kernels run on one side, the GPU or the host,
//! so values cross only before it and after it.

use gradloom_ir::{Graph, Id, Node, Origin};
use gradloom_passes::partition::Region;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

/// The steps that the cost model expects of a while loop. Solvers take tens to hundreds.
const EXPECTED_WHILE_STEPS: f64 = 100.0;

#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    pub instructions: Vec<Instruction>,
    /// Each comes before those within it.
    pub blocks: Vec<Block>,
    pub nests: Vec<Nest>,
    /// The graph whose loops and branches these are, if there are any.
    pub source: Option<Graph>,
    /// For each kernel, the innermost block and the nest that hold it.
    holders: Vec<(Option<usize>, Option<usize>)>,
    /// The values that a kernel's step reads and writes by way of its block or nest.
    reads: HashMap<usize, Vec<Id>>,
    writes: HashMap<usize, Vec<Id>>,
}

/// Kernels, blocks and nests go by their positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Instruction {
    Kernel(usize),
    /// Brings the host what a nest reads there.
    Open(usize),
    /// Brings the GPU what a nest has made for it on the host.
    Close(usize),
    /// Begins a pass through a block, or else goes on after it.
    Enter(usize),
    /// Ends a pass, and goes back to `Enter` if the block is a loop.
    Leave(usize),
}

/// A loop's body, or one branch.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub head: Head,
    /// Its kernels.
    pub steps: Range<usize>,
    /// Its instructions, from its `Enter` to its `Leave`.
    pub instructions: Range<usize>,
    pub parent: Option<usize>,
}

/// What a block does around its kernels.
#[derive(Clone, Debug)]
pub(crate) struct Head {
    pub passes: Passes,
    /// Each page of the state, and that of the next state.
    pub carries: Vec<[Id; 2]>,
    pub slices: Vec<Window>,
    pub rows: Vec<Window>,
    pub origin: Origin,
}

/// How often a block runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Passes {
    Counted {
        length: usize,
        is_reversed: bool,
        /// The steps of the loop in each pass, if that is a strip.
        strip: Option<usize>,
    },
    /// While a bool holds. If the body `idles` once that has failed, it need not be read each time.
    While {
        condition: Id,
        idles: bool,
    },
    /// Once if a bool holds. Otherwise the `Else` that follows runs.
    Then {
        condition: Id,
    },
    Else,
}

/// A value that is, in each pass, another row of a sequence or a stack.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    pub value: Id,
    /// The pages of the sequence that hold it.
    pub pages: Vec<Id>,
    pub rows_in_a_page: usize,
    /// The bytes from one row to the next.
    pub stride: usize,
}

/// An outermost loop or branch, with the kernels that set it up.
#[derive(Clone, Debug)]
pub(crate) struct Nest {
    pub steps: Range<usize>,
    pub results: Vec<Id>,
}

/// A part of a schedule, before it is laid out.
pub(super) enum Item {
    Kernel(Box<Region>),
    Block(Head, Vec<Item>),
    /// With the pages of its results.
    Nest(Vec<Item>, Vec<Id>),
}

impl Head {
    /// One for `control` that moves nothing between its passes.
    pub(super) fn new(passes: Passes, control: &Node) -> Head {
        let (carries, slices, rows) = Default::default();
        Head { passes, carries, slices, rows, origin: control.origin.clone() }
    }
}

impl Window {
    /// The page that holds the row at `position`, and the row's first byte there.
    pub fn locate(&self, position: usize) -> (Id, usize) {
        (self.pages[position / self.rows_in_a_page], position % self.rows_in_a_page * self.stride)
    }

    /// Whether a GPU can bind each row where it lies. Otherwise the row is copied.
    pub fn is_aligned(&self) -> bool {
        self.rows_in_a_page == 1 || self.stride.is_multiple_of(super::offsets::ALIGNMENT)
    }
}

impl Passes {
    pub fn condition(self) -> Option<Id> {
        match self {
            Passes::While { condition, .. } | Passes::Then { condition } => Some(condition),
            Passes::Counted { .. } | Passes::Else => None,
        }
    }

    pub fn is_loop(self) -> bool {
        matches!(self, Passes::Counted { .. } | Passes::While { .. })
    }

    /// How many the cost model expects.
    fn expected(self) -> f64 {
        match self {
            Passes::Counted { length, .. } => length as f64,
            Passes::While { .. } => EXPECTED_WHILE_STEPS,
            Passes::Then { .. } | Passes::Else => 0.5,
        }
    }
}

impl Schedule {
    /// So many kernels, once each.
    pub fn straight(count: usize) -> Schedule {
        Schedule {
            instructions: (0..count).map(Instruction::Kernel).collect(),
            holders: vec![(None, None); count],
            ..Schedule::default()
        }
    }

    /// The schedule of `items`, which come from `source`, and the region of each kernel.
    pub(super) fn of(items: Vec<Item>, source: Graph) -> (Schedule, Vec<Region>) {
        let mut schedule = Schedule { source: Some(source), ..Schedule::default() };
        let mut regions = Vec::new();
        schedule.lay_out(items, (None, None), &mut regions);
        (schedule, regions)
    }

    fn lay_out(
        &mut self,
        items: Vec<Item>,
        (block, nest): (Option<usize>, Option<usize>),
        regions: &mut Vec<Region>,
    ) {
        for item in items {
            let first = regions.len();
            match item {
                Item::Kernel(region) => {
                    self.instructions.push(Instruction::Kernel(first));
                    self.holders.push((block, nest));
                    regions.push(*region);
                }
                Item::Block(head, items) => {
                    let (own, enter) = (self.blocks.len(), self.instructions.len());
                    self.blocks.push(Block {
                        head,
                        steps: 0..0,
                        instructions: 0..0,
                        parent: block,
                    });
                    self.instructions.push(Instruction::Enter(own));
                    self.lay_out(items, (Some(own), nest), regions);
                    self.instructions.push(Instruction::Leave(own));
                    self.blocks[own].steps = first..regions.len();
                    self.blocks[own].instructions = enter..self.instructions.len();
                    self.note_windows(own);
                }
                Item::Nest(items, results) => {
                    let own = self.nests.len();
                    self.instructions.push(Instruction::Open(own));
                    self.lay_out(items, (block, Some(own)), regions);
                    self.instructions.push(Instruction::Close(own));
                    self.reads.entry(regions.len() - 1).or_default().extend(&results);
                    self.nests.push(Nest { steps: first..regions.len(), results });
                }
            }
        }
    }

    /// To the flow of data, a loop's first kernel makes the slices from the sequences and begins
    /// the stacks, and its last one finishes those.
    fn note_windows(&mut self, block: usize) {
        let Block { head: Head { slices, rows, .. }, steps, .. } = &self.blocks[block];
        let pages =
            |windows: &[Window]| Vec::from_iter(windows.iter().flat_map(|own| own.pages.clone()));
        self.reads.entry(steps.start).or_default().extend(pages(slices));
        let writes = self.writes.entry(steps.start).or_default();
        writes.extend(slices.iter().map(|slice| slice.value).chain(pages(rows)));
        self.reads.entry(steps.end - 1).or_default().extend(pages(rows));
    }

    /// The values that must be there for the kernel at `step`, whose region is `region`.
    pub fn reads<'s>(&'s self, step: usize, region: &'s Region) -> impl Iterator<Item = Id> + 's {
        region.inputs.iter().chain(self.reads.get(&step).into_iter().flatten()).copied()
    }

    /// The values that are there after it.
    pub fn writes<'s>(&'s self, step: usize, region: &'s Region) -> impl Iterator<Item = Id> + 's {
        region.outputs.iter().chain(self.writes.get(&step).into_iter().flatten()).copied()
    }

    pub fn nest_of(&self, step: usize) -> Option<&Nest> {
        self.holders[step].1.map(|nest| &self.nests[nest])
    }

    /// The blocks that hold a kernel, the innermost first.
    pub fn around(&self, step: usize) -> impl Iterator<Item = &Block> {
        let parent = |&block: &usize| self.blocks[block].parent;
        std::iter::successors(self.holders[step].0, parent).map(|block| &self.blocks[block])
    }

    /// Until which step a value must last that is made at `made` and read at `step`. A loop that
    /// does not make it reads it again in its next pass.
    pub fn last_use(&self, made: usize, step: usize) -> usize {
        let repeats = |block: &&Block| block.head.passes.is_loop() && !block.steps.contains(&made);
        self.around(step).filter(repeats).last().map_or(step, |block| block.steps.end - 1)
    }

    /// How often the cost model expects a kernel to run.
    pub fn expected_runs(&self, step: usize) -> f64 {
        self.around(step).next().map_or(1.0, |block| self.expected_passes(block))
    }

    /// The same for a pass through a block.
    pub fn expected_passes(&self, block: &Block) -> f64 {
        let outer = block.parent.map_or(1.0, |parent| self.expected_passes(&self.blocks[parent]));
        outer * block.head.passes.expected()
    }

    /// The values whose places change from pass to pass.
    pub fn moving(&self) -> impl Iterator<Item = Id> {
        self.blocks.iter().flat_map(|Block { head, .. }| {
            let windows = head.slices.iter().chain(&head.rows).map(|window| window.value);
            head.carries.iter().flatten().copied().chain(windows)
        })
    }
}

impl fmt::Display for Passes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            &Passes::Counted { length, is_reversed, strip } => {
                let direction = if is_reversed { ", backwards" } else { "" };
                match strip {
                    Some(steps) => write!(f, "for {length} x {steps} steps{direction}"),
                    None => write!(f, "for {length} steps{direction}"),
                }
            }
            Passes::While { .. } => f.write_str("while"),
            Passes::Then { .. } => f.write_str("if"),
            Passes::Else => f.write_str("else"),
        }
    }
}
