//! The powers of two that bring the operands of a product into f16's range.
//!
//! Each row of the left operand and each column of the right has a *power*: the power of two above
//! its greatest magnitude. It is multiplied by `2^14 / power`, which rounds nothing. An element of
//! the product is then multiplied by [`UNSCALE`], and by the powers of its row and its column.

use crate::families::team::Team;
use crate::shader::{BOOL, Memory, Shader, U32, Val, Var};

/// What a power is scaled to.
pub const SCALED_POWER: f32 = (1 << 14) as f32;
/// Undoes the `2^14` of both operands.
pub const UNSCALE: f32 = 1.0 / (SCALED_POWER * SCALED_POWER);
/// The workgroup memory of [`Scales`]: one word, padded to a quad.
pub const SCALES_BYTES: usize = 16;

pub fn power_above(greatest: Val<'_>) -> Val<'_> {
    greatest.library("power_above", &[]).hint("power")
}

/// `2^14 / power`.
pub fn factor_into_f16(power: Val<'_>) -> Val<'_> {
    power.library("into_f16", &[]).hint("factor")
}

pub fn is_finite(value: Val<'_>) -> Val<'_> {
    value.shader.library("is_finite", BOOL, &[value]).hint("finite")
}

/// The greatest magnitude in some quads, leaving out NaN.
pub fn greatest_magnitude<'s>(quads: &[Val<'s>]) -> Val<'s> {
    let lanes = quads.iter().flat_map(|quad| quad.lanes());
    let zero = quads[0].shader.float(0.0);
    lanes.fold(zero, |greatest, value| greatest.max(value.abs()).hint("magnitude"))
}

/// Finds powers, and remembers enough to tell whether any operand was infinite.
pub struct Scales<'s> {
    /// The greatest magnitude that this thread has met.
    largest: Var<'s>,
    /// Whether any thread's is infinite.
    infinite: Memory<'s>,
}

impl<'s> Scales<'s> {
    /// A barrier must come between this and [`Scales::met_infinity`].
    pub fn new(shader: &'s Shader) -> Scales<'s> {
        let infinite = shader.shared("infinite", U32, 1);
        infinite.store_racing(shader.index(0), shader.word(0));
        Scales { largest: shader.var("largest", shader.float(0.0)), infinite }
    }

    /// The power of one row, of which each member of `team` has some `quads`.
    pub fn row_power(&self, team: &Team<'s>, quads: &[Val<'s>]) -> Val<'s> {
        self.power_in_team(team, greatest_magnitude(quads))
    }

    /// The power above the greatest of the members' magnitudes.
    pub fn power_in_team(&self, team: &Team<'s>, magnitude: Val<'s>) -> Val<'s> {
        let greatest = team.combine("greatest", magnitude, Val::max);
        self.note(greatest);
        greatest.shader.keep(power_above(greatest))
    }

    /// Counts a value towards [`Scales::met_infinity`], if it is plus infinity.
    pub fn note(&self, value: Val<'s>) {
        self.largest.update(|largest| largest.max(value));
    }

    /// Whether any thread of the workgroup has met an infinity, whose halves do not add up to it.
    pub fn met_infinity(&self) -> Val<'s> {
        let largest = self.largest.get();
        let shader = largest.shader;
        let flag = shader.index(0);
        shader.when(!is_finite(largest), || self.infinite.store_racing(flag, shader.word(1)));
        shader.barrier();
        self.infinite.read("infinite", flag).is(1).hint("met_infinity")
    }
}
