//! A thread's sums in an exact tile, and the three ways in which they take a step.
//!
//! | Way | When | Instructions a term |
//! |---|---|---|
//! | The device's `fma` | The workgroup's least operands rule out a subnormal | 1 |
//! | The same, with a test of each result | Some products are tiny, but no operand is subnormal | 3 |
//! | `exact_fma`, in a loop over memory | An operand or a result is subnormal | 15 or more |
//!
//! The second is common in training, where a softmax gives tiny weights that join larger sums. A
//! device whose `fma` is not fused has only the third.

use super::subtrees::Subtrees;
use crate::evaluate::{binary, multiply_add};
use crate::families::matmul::panels::Panels;
use crate::families::panel::multiply;
use crate::shader::{Index, Kind, Memory, Shader, U32, Val, Var, quad_of, splat};
use gradloom_ir::{Binary, DType};

/// If the biased exponents of two normal factors add up to this, their product is at least 2^-80.
/// Its 47 bits then end at or above 2^-126, the least normal number. So do those of any addend that is
/// large enough to cancel it, and the sum is zero or normal.
const LEAST_SAFE_EXPONENTS: u32 = 2 * 127 - 80;
/// A number with this biased exponent is a multiple of 2^-126. So is any sum of such numbers, which is
/// therefore zero or normal.
const LEAST_COARSE_EXPONENT: u32 = 24;
/// The greatest biased exponent, which zeros count as having.
const GREATEST_EXPONENT: u32 = 0xff;
/// Twice the word of 2^-125. A result this large was not flushed, or rounded up from a subnormal.
const LEAST_TRUSTED_RESULT: u32 = 2 << 24;

pub struct TileSums<'a, 's> {
    shader: &'s Shader,
    /// Its values at hand are the sums, unless they are in registers.
    subtrees: &'a Subtrees<'s>,
    registers: Option<Registers<'s>>,
}

/// The sums as floats, and what tells whether the device may compute with them.
struct Registers<'s> {
    sums: Vec<Var<'s>>,
    /// Whether the sums are in the subtrees' memory instead, as one of them may be subnormal.
    are_spilled: Var<'s>,
    /// Whether every block's sums so far were multiples of 2^-126.
    are_coarse: Var<'s>,
    /// For A and for B: the step's number, above how far its least exponent is below the greatest.
    /// Each step's words exceed the last's, so that an atomic maximum needs no reset between them.
    smallness: Memory<'s>,
}

impl<'a, 's> TileSums<'a, 's> {
    pub fn new(subtrees: &'a Subtrees<'s>, thread: Index<'s>, fuses_fma: bool) -> TileSums<'a, 's> {
        let registers = fuses_fma.then(|| Registers::new(thread, subtrees.trees()));
        TileSums { shader: thread.shader(), subtrees, registers }
    }

    pub fn clear(&self) {
        let TileSums { shader, subtrees, .. } = self;
        let Some(registers) = &self.registers else {
            let zero = splat(shader.word(0));
            return shader.repeat("quad", subtrees.trees(), |quad| subtrees.set(quad, zero));
        };
        // Given a zero that it can see, a driver may drop the first addition, which turns -0 into 0.
        let zero = splat(shader.float(0.0).opaque());
        registers.sums.iter().for_each(|sum| sum.set(zero));
        registers.are_spilled.set(shader.truth(false));
    }

    /// Tells the workgroup of the operands that this thread has stored for `step`.
    pub fn note_operands(&self, panels: &Panels<'_, 's>, step: Index<'s>) {
        let Some(registers) = &self.registers else { return };
        let top = (step * (GREATEST_EXPONENT as usize + 1) + GREATEST_EXPONENT as usize).val();
        for (operand, quads) in panels.prefetched.iter().enumerate() {
            let exponent = least_exponent(quads.iter().map(Var::get));
            registers.smallness.raise(self.shader.index(operand), top - exponent);
        }
    }

    /// Takes the step that is in `panels`.
    pub fn add_products(&self, panels: &Panels<'_, 's>) {
        let shader = self.shader;
        let Some(registers) = &self.registers else {
            self.multiply_exactly(panels);
            return;
        };
        shader.comment("The device's `fma` serves unless a subnormal may arise.");
        let [a, b] = [0, 1].map(|operand| {
            let smallness = registers.smallness.read("smallness", shader.index(operand));
            (!smallness & shader.word(GREATEST_EXPONENT)).hint("exponent")
        });
        let are_normal = !a.is(0) & !b.is(0) & !registers.are_spilled.get();
        let are_normal = shader.define("are_normal", are_normal);
        let are_large = (a + b).compare(">=", shader.word(LEAST_SAFE_EXPONENTS));
        let is_safe = shader.define("is_safe", are_normal & are_large);
        shader.when(is_safe.likely(), || multiply(&registers.sums, &panels.rows, &panels.columns));
        shader.rarely(!is_safe, || {
            self.spill();
            let is_done = shader.var("is_done", shader.truth(false));
            shader.when(are_normal, || is_done.set(multiply_and_test(&registers.sums, panels)));
            shader.when(!is_done.get(), || {
                registers.are_spilled.set(self.multiply_exactly(panels));
                for (number, sum) in registers.sums.iter().enumerate() {
                    sum.set(self.subtrees.get(shader.index(number)).bitcast(Kind::F32));
                }
            });
        });
    }

    /// Joins the sums to their trees, as leaf `block` of `blocks`.
    pub fn join(&self, block: Index<'s>, blocks: Index<'s>) {
        let TileSums { shader, subtrees, .. } = self;
        let join_exactly = || {
            subtrees.join(block, blocks, |a, b| {
                quad_of(|lane| binary(Binary::Add, DType::F32, a.lane(lane), b.lane(lane)))
            });
        };
        let Some(registers) = self.registers.as_ref().filter(|_| subtrees.has_levels()) else {
            return join_exactly();
        };
        let Registers { sums, are_spilled, are_coarse, .. } = registers;
        let least = least_exponent(sums.iter().map(|sum| sum.get().bitcast(Kind::U32)));
        let is_coarse = least.compare(">=", shader.word(LEAST_COARSE_EXPONENT));
        are_coarse.update(|so_far| so_far & is_coarse & !are_spilled.get());
        shader.when(are_coarse.get().likely(), || {
            subtrees.join_registers(sums, block, blocks, |a, b| a + b);
        });
        shader.rarely(!are_coarse.get(), || {
            self.spill();
            are_spilled.set(shader.truth(true));
            join_exactly();
        });
    }

    /// Makes the sums the subtrees' values at hand, unless they are already.
    pub fn spill(&self) {
        let Some(Registers { sums, are_spilled, .. }) = &self.registers else { return };
        self.shader.when((!are_spilled.get()).likely(), || {
            for (number, sum) in sums.iter().enumerate() {
                self.subtrees.set(self.shader.index(number), sum.get().bitcast(Kind::U32));
            }
        });
    }

    /// Adds one step's products to the subtrees' values at hand, whatever their size. Gives whether
    /// any sum may now be subnormal.
    fn multiply_exactly(&self, Panels { rows, columns, .. }: &Panels<'_, 's>) -> Val<'s> {
        let TileSums { shader, subtrees, .. } = self;
        let row_quads = columns.quads.len();
        let has_subnormal = shader.var("has_subnormal", shader.truth(false));
        shader.repeat("quad", subtrees.trees(), |number| {
            let row = number / row_quads;
            let sums = shader.var("sums", subtrees.get(number));
            shader.repeat("k", rows.panel.depth(), |k| {
                let four_rows = rows.panel.get(k, rows.quad(row / 4));
                let b = columns.panel.get(k, columns.quad(number % row_quads));
                let or_lane =
                    |a, lane| (row % 4).within(lane, 1).inside.select(four_rows.lane(lane), a);
                let a = (1..4).fold(four_rows.lane(0), or_lane);
                sums.update(|old| {
                    quad_of(|lane| multiply_add(DType::F32, a, b.lane(lane), old.lane(lane)))
                });
            });
            subtrees.set(number, sums.get());
            has_subnormal.update(|any| any | least_exponent([sums.get()]).is(0));
        });
        has_subnormal.get()
    }
}

impl<'s> Registers<'s> {
    fn new(thread: Index<'s>, quads: usize) -> Registers<'s> {
        let shader = thread.shader();
        let smallness = shader.shared("smallness", U32, 2);
        let operand = thread.clamped(2);
        shader.when(operand.inside, || smallness.store(operand.at, shader.word(0)));
        shader.barrier();
        Registers {
            sums: shader.zero_quads("sum", quads),
            are_spilled: shader.var("are_spilled", shader.truth(false)),
            are_coarse: shader.var("are_coarse", shader.truth(true)),
            smallness,
        }
    }
}

/// Adds one step's products to `sums` with the device's `fma`, and gives whether every result is
/// too large to have been flushed. A zero factor leaves its sum as it was, so it excuses that result.
fn multiply_and_test<'s>(
    sums: &[Var<'s>],
    Panels { rows, columns, .. }: &Panels<'_, 's>,
) -> Val<'s> {
    let shader = rows.quads[0].shader();
    let trusted = shader.word(LEAST_TRUSTED_RESULT);
    let excuse = |factor| doubled(factor).is(0).select(trusted, shader.word(0)).hint("excuse");
    let least = shader.var("least", trusted);
    shader.repeat("k", rows.panel.depth(), |k| {
        let row_values = rows.read(k).into_iter().flat_map(Val::lanes);
        let column_quads = columns.read(k);
        for (row, sums) in row_values.zip(sums.chunks(column_quads.len())) {
            let mut sizes = Vec::new();
            for (&column, sum) in column_quads.iter().zip(sums) {
                sum.update(|sum| splat(row).fma(column, sum));
                let results = sum.get().lanes().into_iter().zip(column.lanes());
                sizes.extend(results.map(|(result, factor)| doubled(result) + excuse(factor)));
            }
            least.update(|so_far| least_of([so_far, least_of(sizes) | excuse(row)]));
        }
    });
    least.get().compare("==", trusted)
}

/// The least biased exponent among the nonzero floats in some quads of words, or one less.
fn least_exponent<'s>(quads: impl IntoIterator<Item = Val<'s>>) -> Val<'s> {
    // Subtracting one takes a zero round to the greatest word.
    let least = least_of(quads.into_iter().flat_map(Val::lanes).map(|x| doubled(x) - x.like(1)));
    (least >> least.like(24)).hint("exponent")
}

/// Twice a float's word, which drops its sign.
fn doubled(x: Val<'_>) -> Val<'_> {
    let word = x.bitcast(Kind::U32);
    word * word.like(2)
}

fn least_of<'s>(words: impl IntoIterator<Item = Val<'s>>) -> Val<'s> {
    words.into_iter().reduce(|a, b| a.builtin("min", &[b])).expect("there is a word")
}
