//! Epilogues of plain arithmetic on f32, which run in the processor's registers.
//!
//! A tape writes each step's result to memory. For a bias and an activation after a small product,
//! that costs more than the product. So such a tape is also compiled for a machine with one
//! accumulator, which is several vectors wide:
//!
//! ```text
//! for each run of the tile, and each few vectors of it:
//!     for each instruction: accumulator = op(accumulator, operand), or save it, or store it
//! ```
//!
//! The bits are the tape's. Every op keeps a NaN a NaN, so only a store has to make it canonical.

use super::Simd;
use super::element::Wide;
use super::memory::{Memory, View};
use super::simd::FloatJob;
use super::tape::{Action, Step, Tile};
use super::vector::{MOST_LANES, Vector};
use bytemuck::cast_slice;
use gradloom_ir::{Binary, DType, Elementwise, Unary};

/// The most views that the code reads and writes, and the most values that it saves.
const SLOTS: usize = 6;
/// The most vectors in the accumulator. Choosing an instruction costs about as much as running it
/// on so many.
const VECTORS: usize = 8;

#[derive(Clone, Copy)]
enum Operand {
    Constant(f32),
    Seed,
    /// One of the views that it reads.
    View(usize),
    Saved(usize),
}

#[derive(Clone, Copy)]
enum Instruction {
    Take(Operand),
    Add(Operand),
    Multiply(Operand),
    Subtract(Operand),
    SubtractFrom(Operand),
    Divide(Operand),
    /// The maximum with a constant that is neither NaN nor a negative zero.
    AtLeast(f32),
    /// The minimum with a constant that is neither NaN nor a positive zero.
    AtMost(f32),
    Save(usize),
    /// To one of the views that it writes.
    Store(usize),
}

#[derive(Clone, Default)]
pub struct AccumulatorCode {
    instructions: Vec<Instruction>,
    reads: Vec<View>,
    writes: Vec<View>,
}

impl AccumulatorCode {
    /// The code of a tape that has a seed, if it has instructions for all of the steps.
    pub fn new(steps: &[Step]) -> Option<AccumulatorCode> {
        let is_seeded = steps.iter().any(|step| matches!(step.action, Action::Seed));
        if !is_seeded || steps.iter().any(|step| step.dtype != DType::F32) {
            return None;
        }
        let mut code = AccumulatorCode::default();
        // Where each step's value can be had again, and which one is in the accumulator.
        let mut kept: Vec<Option<Operand>> = vec![None; steps.len()];
        let mut held = None;
        let mut saved = 0;
        let is_leaf = |step: &Step| matches!(step.action, Action::Seed | Action::Load(_));
        for (at, step) in steps.iter().enumerate() {
            if is_leaf(step) {
                kept[at] = Some(match &step.action {
                    Action::Load(view) => code.read(view)?,
                    _ => Operand::Seed,
                });
                continue;
            }
            let side = step.args.iter().position(|&arg| Some(arg) == held).unwrap_or(0);
            let own = *step.args.get(side)?;
            if held != Some(own) {
                code.instructions.push(Instruction::Take(kept[own]?));
            }
            let instruction = match &step.action {
                Action::Map(Elementwise::Unary(Unary::Relu)) => Instruction::AtLeast(0.0),
                &Action::Map(Elementwise::Binary(op)) => {
                    Instruction::binary(op, side == 1, kept[step.args[1 - side]]?)?
                }
                Action::MapView(mixed, view) => {
                    Instruction::binary(mixed.op, mixed.is_flipped, code.read(view)?)?
                }
                // A value that is only moved has to keep the bits of its NaNs.
                Action::Store(view)
                    if view.layout.is_dense() && !matches!(steps[own].action, Action::Load(_)) =>
                {
                    code.writes.push(view.clone());
                    Instruction::Store(code.writes.len() - 1)
                }
                _ => return None,
            };
            code.instructions.push(instruction);
            if matches!(instruction, Instruction::Store(_)) {
                held = Some(own);
                continue;
            }
            held = Some(at);
            // The next step that computes anything finds it in the accumulator.
            let later = steps[at + 1..].iter().filter(|step| !is_leaf(step));
            let uses = |step: &Step| step.args.iter().filter(|&&arg| arg == at).count();
            if later.enumerate().any(|(distance, step)| uses(step) > usize::from(distance == 0)) {
                code.instructions.push(Instruction::Save(saved));
                kept[at] = Some(Operand::Saved(saved));
                saved += 1;
            }
        }
        (saved.max(code.reads.len()).max(code.writes.len()) <= SLOTS).then_some(code)
    }

    /// The operand for a view, if its runs are of neighbours or of one value.
    fn read(&mut self, view: &View) -> Option<Operand> {
        if let Some(constant) = view.uniform_constant() {
            return Some(Operand::Constant(constant));
        }
        self.reads.push(view.clone());
        let suits = view.is_in_memory() && matches!(view.layout.innermost().stride, 0 | 1);
        suits.then_some(Operand::View(self.reads.len() - 1))
    }

    /// Does the tape's work on a tile, and says so. It gives up if the tile's runs are shorter than
    /// a vector, or one is not a single run in each view.
    ///
    /// # Safety
    /// The tile belongs to the calling task alone.
    pub unsafe fn run(&self, simd: Simd, tile: Tile<'_>, memory: &Memory<'_>) -> bool {
        tile.length >= MOST_LANES && simd.in_floats(Run { code: self, tile, memory })
    }
}

impl Instruction {
    /// `op` of the accumulator and `other`, or the other way around if `is_flipped`.
    fn binary(op: Binary, is_flipped: bool, other: Operand) -> Option<Instruction> {
        let is_bound = |bound: f32, tie: f32| !bound.is_nan() && bound.to_bits() != tie.to_bits();
        Some(match (op, other) {
            (Binary::Add, _) => Instruction::Add(other),
            (Binary::Mul, _) => Instruction::Multiply(other),
            (Binary::Sub, _) if is_flipped => Instruction::SubtractFrom(other),
            (Binary::Sub, _) => Instruction::Subtract(other),
            (Binary::Div, _) if !is_flipped => Instruction::Divide(other),
            (Binary::Max, Operand::Constant(bound)) if is_bound(bound, -0.0) => {
                Instruction::AtLeast(bound)
            }
            (Binary::Min, Operand::Constant(bound)) if is_bound(bound, 0.0) => {
                Instruction::AtMost(bound)
            }
            _ => return None,
        })
    }
}

/// Code on a tile that belongs to the task that made this.
struct Run<'r> {
    code: &'r AccumulatorCode,
    tile: Tile<'r>,
    memory: &'r Memory<'r>,
}

/// Where one run of a tile lies. Each pointer is good for the run's length, unless it `repeats`.
struct Places {
    seed: *const f32,
    reads: [*const f32; SLOTS],
    /// Whether each view has one value for the whole run.
    repeats: [bool; SLOTS],
    writes: [*mut f32; SLOTS],
}

impl FloatJob for Run<'_> {
    type Output = bool;

    #[inline(always)]
    unsafe fn run<V: Vector<f32>>(self) -> bool {
        let Run { code, tile, memory } = self;
        let Tile { length, seed: (seed, pitch), .. } = tile;
        let mut places = Places {
            seed: std::ptr::null(),
            reads: [std::ptr::null(); SLOTS],
            repeats: [false; SLOTS],
            writes: [std::ptr::null_mut(); SLOTS],
        };
        let mut saved = std::mem::MaybeUninit::<[[V; VECTORS]; SLOTS]>::uninit();
        let mut sources: [&[f32]; SLOTS] = [&[]; SLOTS];
        for (slot, view) in code.reads.iter().enumerate() {
            sources[slot] = cast_slice(memory.read(&view.buffer));
            places.repeats[slot] = view.layout.innermost().stride == 0;
        }
        let seed: &[f32] = cast_slice(seed);
        for (row, &start) in tile.starts.iter().enumerate() {
            places.seed = seed[row * pitch / size_of::<f32>()..][..length].as_ptr();
            for (slot, view) in code.reads.iter().enumerate() {
                let Some(offset) = view.layout.offset_of_run(start..start + length) else {
                    return false;
                };
                let count = if places.repeats[slot] { 1 } else { length };
                places.reads[slot] = sources[slot][offset as usize..][..count].as_ptr();
            }
            for (slot, view) in code.writes.iter().enumerate() {
                // SAFETY: the task has the tile to itself, and each view has a buffer or a part of
                // one that is its own.
                let result = unsafe { memory.slice_mut(view, start..start + length) };
                places.writes[slot] = result.as_mut_ptr().cast();
            }
            let saved = saved.as_mut_ptr().cast::<[V; VECTORS]>();
            let mut done = 0;
            while done < length {
                // SAFETY: the caller vouches for the instructions, the run is at least a vector
                // long, and `saved` has room for each slot.
                done += unsafe {
                    if V::LANES == MOST_LANES && length - done > VECTORS / 2 * V::LANES {
                        code.few::<V, VECTORS>(&places, done, length, saved)
                    } else {
                        code.few::<V, { VECTORS / 2 }>(&places, done, length, saved)
                    }
                };
            }
        }
        true
    }
}

impl AccumulatorCode {
    /// Runs on `COUNT` vectors from `first`, and gives their number of elements. Those that would
    /// pass the run's `length` overlap the ones before, and store the same values again.
    ///
    /// # Safety
    /// The processor has `V`'s instructions, `length` is at least a vector, and `saved` has room
    /// for [`SLOTS`] values.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops unroll into registers")]
    unsafe fn few<V: Vector<f32>, const COUNT: usize>(
        &self,
        places: &Places,
        first: usize,
        length: usize,
        saved: *mut [V; VECTORS],
    ) -> usize {
        let starts: [usize; COUNT] =
            std::array::from_fn(|at| (first + at * V::LANES).min(length - V::LANES));
        // SAFETY: the caller vouches for the instructions and for `saved`, whose slots the code
        // writes before it reads them. Each vector lies within the run.
        unsafe {
            let mut held = [V::splat(0.0); COUNT];
            macro_rules! each {
                (|$at:ident| $other:expr, $function:expr) => {
                    for $at in 0..COUNT {
                        held[$at] = held[$at].zip($other, $function);
                    }
                };
            }
            macro_rules! apply {
                ($operand:expr, $function:expr) => {{
                    let (from, repeats) = match $operand {
                        Operand::Constant(value) => (std::ptr::from_ref(value), true),
                        Operand::Seed => (places.seed, false),
                        &Operand::View(slot) => (places.reads[slot], places.repeats[slot]),
                        &Operand::Saved(slot) => {
                            each!(|at| (*saved.add(slot))[at], $function);
                            continue;
                        }
                    };
                    if repeats {
                        let value = V::splat(*from);
                        each!(|at| value, $function);
                    } else {
                        each!(|at| V::load(from.add(starts[at])), $function);
                    }
                }};
            }
            for instruction in &self.instructions {
                match instruction {
                    Instruction::Take(operand) => apply!(operand, |_, other| other),
                    Instruction::Add(operand) => apply!(operand, |x, other| x + other),
                    Instruction::Multiply(operand) => apply!(operand, |x, other| x * other),
                    Instruction::Subtract(operand) => apply!(operand, |x, other| x - other),
                    Instruction::SubtractFrom(operand) => apply!(operand, |x, other| other - x),
                    Instruction::Divide(operand) => apply!(operand, |x, other| x / other),
                    &Instruction::AtLeast(bound) => {
                        each!(|at| V::splat(bound), |x, bound| if x <= bound { bound } else { x })
                    }
                    &Instruction::AtMost(bound) => {
                        each!(|at| V::splat(bound), |x, bound| if x >= bound { bound } else { x })
                    }
                    &Instruction::Save(slot) => saved.add(slot).cast::<[V; COUNT]>().write(held),
                    &Instruction::Store(slot) => {
                        for at in 0..COUNT {
                            let value = held[at].zip(held[at], |x, _| x.canonical());
                            value.store(places.writes[slot].add(starts[at]));
                        }
                    }
                }
            }
        }
        COUNT * V::LANES
    }
}
