//! All that is chosen about how one product runs, and the sizes that follow from it.

use super::shapes::TileShape;
use crate::families::halves;
use crate::families::matmul::product::{Extent, Operand};
use crate::work::MatrixUnits;
use std::fmt;

/// A main loop of so many steps, each of so many fragments, is long.
const LONG_LOOP_STEPS: usize = 32;
const LONG_LOOP_FRAGMENTS: usize = 4;

/// How the operands become f16s.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    /// They are f16s.
    Native,
    /// Scaled into f16's range and rounded, which is exact for bf16.
    Rounded,
    /// Scaled, and split into a high and a low half.
    Split,
}

/// What kernels of their own do to the operands before the product.
#[derive(Clone, Copy, PartialEq)]
pub enum Prepass {
    None,
    /// They find each line's scale.
    Measure,
    /// They also scale and round the operands, once for all tiles. That gains nothing for split
    /// operands, whose three products are the bottleneck.
    Convert,
}

#[derive(Clone, Copy, PartialEq)]
pub struct FragmentTiling {
    pub units: MatrixUnits,
    pub shape: TileShape,
    pub encoding: Encoding,
    pub prepass: Prepass,
    /// The slices of split-K, or one.
    pub k_slices: usize,
    /// The steps in a run of two-level summation, if the sums are long enough to need it.
    pub run_steps: Option<usize>,
    /// Whether the product has work enough to repay a longer compile.
    pub is_heavy: bool,
}

/// How one step of one operand lies in workgroup memory.
///
/// It keeps the orientation that the operand has in its buffer, so that loads are wide and stores
/// do not collide on banks. Each row has the high halves, then any low halves, then padding.
#[derive(Clone, Copy)]
pub struct SharedLayout {
    /// Whether there is a row for each line of the operand, and not for each k.
    pub is_k_major: bool,
    pub rows: usize,
    /// The quads of one half in a row.
    pub quads: usize,
    /// The quads from one row to the next.
    pub stride: usize,
}

impl FragmentTiling {
    /// The elements of C in a workgroup.
    pub fn tile(self) -> Extent {
        let TileShape { subgroups, fragments, .. } = self.shape;
        Extent {
            rows: subgroups.rows * fragments.rows * self.units.side,
            columns: subgroups.columns * fragments.columns * self.units.side,
        }
    }

    /// The terms in one step of the main loop.
    pub fn step_depth(self) -> usize {
        self.shape.step_fragments * self.units.side
    }

    /// How many copies of a step a driver is to make in a main loop of `steps`, if it is held back.
    ///
    /// Each copy adds about 0.1 s to a compile. Split operands need two, as with one they take up to
    /// 40% longer. Four save up to 5% more in a plain product, though a convolution can lose as
    /// much. Other operands gain from copies only in a long loop, and then about 4%.
    pub fn step_copies(self, steps: usize) -> Option<usize> {
        let is_long = steps >= LONG_LOOP_STEPS && self.shape.step_fragments >= LONG_LOOP_FRAGMENTS;
        match self.encoding {
            Encoding::Split if self.is_heavy && steps.is_multiple_of(4) => Some(4),
            Encoding::Split => Some(2),
            Encoding::Native | Encoding::Rounded => (!is_long).then_some(1),
        }
    }

    pub fn threads(self) -> usize {
        self.shape.subgroups.area() * self.units.subgroup
    }

    pub fn is_scaled(self) -> bool {
        self.encoding != Encoding::Native
    }

    /// The f16s that stand for one element of an operand.
    pub fn halves(self, operand: &Operand) -> usize {
        if self.encoding == Encoding::Split && !operand.has_few_digits() { 2 } else { 1 }
    }

    pub fn shared_layout(self, operand: &Operand) -> SharedLayout {
        let is_k_major = operand.is_k_major || self.prepass == Prepass::Convert;
        let lines = self.tile().along(operand.factor);
        let rows = if is_k_major { lines } else { self.step_depth() };
        let quads = if is_k_major { self.step_depth() / 4 } else { lines / 4 };
        SharedLayout {
            is_k_major,
            rows,
            quads,
            stride: halves::row_stride(quads, self.halves(operand)),
        }
    }
}

impl fmt::Display for FragmentTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Extent { rows, columns } = self.shape.subgroups;
        write!(f, "{rows}x{columns} subgroups")?;
        if let Some(steps @ 2..) = self.run_steps {
            write!(f, ", {steps} steps a run")?;
        }
        f.write_str(match self.prepass {
            Prepass::None => "",
            Prepass::Measure => ", operands measured",
            Prepass::Convert => ", operands converted",
        })
    }
}
