//! The tile shapes that the kernel can take, with their measured speeds.
//!
//! To add one, add a row to [`SHAPES`]. `selection` leaves it out wherever it does not fit the
//! device, and offers it to the tuner wherever its times make it one of the cheapest. To get those
//! times, run `gradloom bench gemm_f32_4096 gemm_f16_4096 --verbose` with the row's times set to 1.

use crate::families::matmul::product::Extent;

/// How a workgroup's tile is made of fragments. With fragments of 16x16, the first row of
/// [`SHAPES`] is a tile of 128x128x32 in which each of 8 subgroups has 64x32 sums.
#[derive(Clone, Copy, PartialEq)]
pub struct TileShape {
    /// The subgroups down and across the tile.
    pub subgroups: Extent,
    /// The fragments of sums in each subgroup.
    pub fragments: Extent,
    /// The fragments along K in one step of the main loop.
    pub step_fragments: usize,
}

/// A row of the table.
pub struct RatedShape {
    pub shape: TileShape,
    /// The steps in a run of two-level summation, where split operands need that. More than one
    /// takes registers for a second set of sums, so large subgroup tiles have one.
    pub run_steps: usize,
    pub times: Times,
}

/// Tens of microseconds for a product of side 4096, on an H100's compute queue.
///
/// Some are estimated from other sizes. Some are raised, because the shape is slower in the
/// products of whole models.
#[derive(Clone, Copy)]
pub struct Times {
    /// For f32 operands that are split into two halves.
    pub split: usize,
    /// For f16 operands.
    pub native: usize,
    /// For operands that a prepass has converted to f16, without that prepass.
    pub converted: usize,
}

macro_rules! shapes {
    ($(
        $subgroup_rows:literal x $subgroup_columns:literal,
        $fragment_rows:literal x $fragment_columns:literal x $step_fragments:literal,
        $run_steps:literal => $split:literal, $native:literal, $converted:literal;
    )*) => {
        &[$(RatedShape {
            shape: TileShape {
                subgroups: Extent::new($subgroup_rows, $subgroup_columns),
                fragments: Extent::new($fragment_rows, $fragment_columns),
                step_fragments: $step_fragments,
            },
            run_steps: $run_steps,
            times: Times { split: $split, native: $native, converted: $converted },
        }),*]
    };
}

pub const SHAPES: &[RatedShape] = shapes! {
//  subgroups  fragments   run steps   split  native  converted
    2 x 4,     4 x 2 x 2,  4      =>   136,   70,     70;
    2 x 2,     2 x 4 x 2,  4      =>   158,   65,     65;
    2 x 2,     4 x 2 x 2,  4      =>   166,   67,     67;
    2 x 4,     3 x 2 x 2,  4      =>   148,   59,     59;
    2 x 2,     4 x 4 x 4,  1      =>   500,   42,     45;
    2 x 2,     4 x 4 x 2,  1      =>   190,   53,     56;
    2 x 4,     4 x 4 x 2,  1      =>   400,   56,     56;
    2 x 2,     4 x 4 x 1,  1      =>   164,   57,     57;
    4 x 2,     2 x 3 x 2,  4      =>   155,   70,     70;
    2 x 2,     4 x 3 x 2,  1      =>   400,   57,     57;
    2 x 2,     3 x 3 x 2,  1      =>   250,   62,     62;
    2 x 4,     2 x 2 x 2,  4      =>   180,   70,     70;
    4 x 2,     2 x 2 x 2,  4      =>   190,   73,     73;
    2 x 2,     2 x 2 x 2,  4      =>   196,   75,     75;
    2 x 2,     2 x 2 x 2,  1      =>   209,   76,     76;
    2 x 2,     2 x 2 x 1,  1      =>   294,   90,     90;
    1 x 4,     2 x 2 x 2,  4      =>   290,   100,    100;
    1 x 4,     2 x 2 x 4,  2      =>   280,   95,     95;
    2 x 4,     1 x 1 x 4,  1      =>   355,   109,    109;
    2 x 2,     1 x 1 x 4,  1      =>   339,   137,    137;
    1 x 4,     1 x 1 x 4,  1      =>   377,   139,    139;
};

/// For a software adapter, which takes a good part of a second to compile each multiplication.
/// The times only make the smallest the default. The others are there for tests to choose.
pub const EMULATED_SHAPES: &[RatedShape] = shapes! {
//  subgroups  fragments   run steps   split   native  converted
    2 x 2,     1 x 1 x 1,  1      =>   1,      1,      1;
    2 x 2,     1 x 1 x 2,  2      =>   65_536, 65_536, 65_536;
    2 x 2,     2 x 1 x 1,  1      =>   65_536, 65_536, 65_536;
    4 x 2,     1 x 2 x 1,  1      =>   65_536, 65_536, 65_536;
};
