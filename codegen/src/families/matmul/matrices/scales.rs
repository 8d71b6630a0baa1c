//! A power of two for each row and column of a tile, which brings it into f16's range.
//!
//! Without them, large values would overflow and small gradients would vanish. Scaling by a power
//! of two is exact, and the epilogue undoes it. A scale is stored as a biased exponent, and
//! `shader/scaling.wgsl` has the arithmetic.
//!
//! A [prepass](super::prepass) can find the scales, but reads the operands once more, which only a
//! large product can afford. Otherwise they are guessed:
//!
//! ```text
//! guess each line's scale from the first step
//! compute the tile, and find each line's true maximum on the way
//! if a guess was wrong by thousands of times: compute the tile again with the true maxima
//! ```

use super::loader::TileLoader;
use super::tiling::FragmentTiling;
use crate::families::matmul::product::{Extent, Factor, Operand, Product};
use crate::shader::{F32, Index, Kind, Memory, Shader, U32, Val, quad_of};

/// What `scale_verdict` gives if another scale would suit a line. Zero means that its own does.
const NEEDS_ANOTHER_SCALE: i32 = 1;
/// What it gives for a line with an infinity.
const NO_SCALE_FITS: u32 = 2;
/// The scale of a line with an infinity: that float's biased exponent.
const INFINITE: i32 = 255;

/// A guess may be 16 times too high or 512 times too low. A line's greatest is at least that of its
/// first step, so it is guessed to be this many times that.
const ABOVE_FIRST_STEP: f32 = 16.0;
/// A line of which nothing is known is guessed to be this share of the greatest, which suits lines
/// from 1/128 of the greatest.
const TYPICAL_LINE: f32 = 0.125;

/// The scales in workgroup memory: those of the tile's rows, and then those of its columns.
pub struct LineScales<'s> {
    shader: &'s Shader,
    thread: Index<'s>,
    tile: Extent,
    scales: Memory<'s>,
    /// Each line's greatest magnitude, as bits. After them comes the worst verdict on any line.
    maxima: Memory<'s>,
}

impl<'s> LineScales<'s> {
    pub fn new(tiling: FragmentTiling, thread: Index<'s>) -> LineScales<'s> {
        let shader = thread.shader();
        let tile = tiling.tile();
        let scales = shader.shared("scales", U32, tile.lines());
        let maxima = shader.shared("maxima", U32, tile.lines() + 1);
        let this = LineScales { shader, thread, tile, scales, maxima };
        shader.comment("Clear the maxima of the tile's rows and columns.");
        this.for_each_below(tile.lines() + 1, |line| maxima.store(line, shader.word(0)));
        shader.barrier();
        this
    }

    /// Loads each line's known `scale`, and runs `accumulate`. Gives whether all lines are finite.
    pub fn load(
        &self,
        scale: impl Fn(&Operand, Index<'s>) -> Val<'s>,
        product: &Product,
        accumulate: impl FnOnce(),
    ) -> Val<'s> {
        let shader = self.shader;
        let worst = self.worst_verdict();
        shader.comment("Load the scales that the prepass found.");
        for operand in &product.operands {
            self.for_each_below(self.tile.along(operand.factor), |line| {
                self.scales.store(self.slot(operand.factor, line), scale(operand, line));
                let is_infinite = scale(operand, line).is(INFINITE);
                shader.when(is_infinite, || self.maxima.raise(worst, shader.word(NO_SCALE_FITS)));
            });
        }
        let is_finite = self.maxima.read_uniformly("worst", worst).is(0);
        accumulate();
        is_finite
    }

    /// Guesses the scales and runs `accumulate`, and again if a guess was wrong. Gives whether all
    /// lines are finite.
    pub fn guess(&self, loaders: &[TileLoader<'_, 's>; 2], accumulate: impl FnOnce()) -> Val<'s> {
        let shader = self.shader;
        shader.comment("Guess each line's scale from the first step.");
        loaders.iter().for_each(TileLoader::measure);
        self.publish_maxima(loaders);
        for factor in [Factor::A, Factor::B] {
            self.for_each_below(self.tile.along(factor), |line| {
                self.scales.store(self.slot(factor, line), self.first_guess(factor, line))
            });
        }
        shader.barrier();

        let worst = self.worst_verdict();
        let verdict = shader.var("verdict", shader.word(0));
        shader.repeat("attempt", 2, |_| {
            accumulate();
            shader.comment("Compare each guess with the line's true maximum, and correct it.");
            self.publish_maxima(loaders);
            self.for_each_below(self.tile.lines(), |line| {
                let greatest = self.maxima.read("greatest", line);
                let own = self.scales.read("scale", line).library("scale_verdict", &[greatest]);
                shader.when(!own.hint("verdict").is(0), || {
                    self.maxima.raise(worst, own);
                    self.scales.store(line, greatest.library("scale_for", &[]));
                });
            });
            verdict.set(self.maxima.read_uniformly("worst", worst));
            shader.leave_when(!verdict.get().is(NEEDS_ANOTHER_SCALE));
            shader.comment("A guess was wrong, so start again from the first step.");
            // If it saw that this is step zero, a driver would keep the first loads in registers.
            let first_step = shader.word(0).opaque().assume_below(2);
            loaders.iter().for_each(|loader| loader.fetch(first_step));
        });
        verdict.get().compare("<=", shader.word(NEEDS_ANOTHER_SCALE as u32)).hint("is_finite")
    }

    /// The scale for a line, from the first step's maxima.
    ///
    /// A line often starts with zeros: in a filter's gradient, one tap in three starts in the
    /// padding. It is then taken to be like the operand's other lines.
    fn first_guess(&self, factor: Factor, line: Index<'s>) -> Val<'s> {
        let shader = self.shader;
        let maximum = |line| self.maxima.read("greatest", self.slot(factor, line));
        let own = maximum(line);
        let raised = own.bitcast(Kind::F32) * shader.float(ABOVE_FIRST_STEP);
        let finite = raised.builtin("min", &[shader.float(f32::MAX)]);
        let guess = shader.var("guess", finite.bitcast(Kind::U32));
        shader.when(own.is(0), || {
            shader.repeat("other", self.tile.along(factor), |other| {
                let other = maximum(other);
                guess.update(|guess| guess.max(other));
            });
            let lowered = guess.get().bitcast(Kind::F32) * shader.float(TYPICAL_LINE);
            guess.set(lowered.bitcast(Kind::U32));
        });
        guess.get().library("scale_for", &[])
    }

    /// What multiplies each of a loader's lines.
    pub fn multipliers(&self, loader: &TileLoader<'_, 's>) -> Vec<Val<'s>> {
        let multiplier = |line| {
            let scale = self.scales.read("scale", self.slot(loader.operand.factor, line));
            self.shader.define("multiplier", self.shader.library("scale_factor", F32, &[scale]))
        };
        loader.lines().into_iter().map(multiplier).collect()
    }

    /// The true sums, from the scaled ones at a row and a quad of columns of the tile.
    pub fn undo(&self, sums: Val<'s>, row: Index<'s>, quad: Index<'s>) -> Val<'s> {
        let row_scale = self.scales.read("scale", row);
        let unscaled = quad_of(|lane| {
            let sum = sums.lane(lane);
            let column_scale = self.scales.read("scale", self.slot(Factor::B, quad * 4 + lane));
            sum.library("unscaled", &[row_scale, column_scale])
        });
        unscaled.hint("unscaled")
    }

    /// Raises each line's maximum in workgroup memory to what this thread has seen of it.
    fn publish_maxima(&self, loaders: &[TileLoader<'_, 's>; 2]) {
        for loader in loaders {
            let greatest = loader.greatest.iter().flat_map(|lanes| lanes.get());
            for (line, greatest) in loader.lines().into_iter().zip(greatest) {
                // Magnitudes order as their bits do.
                let slot = self.slot(loader.operand.factor, line).hint("line");
                self.maxima.raise(slot, greatest.bitcast(Kind::U32));
            }
        }
        self.shader.barrier();
    }

    /// Where a line's scale and maximum are.
    fn slot(&self, factor: Factor, line: Index<'s>) -> Index<'s> {
        match factor {
            Factor::A => line,
            Factor::B => line + self.tile.rows,
        }
    }

    /// Where the worst verdict is among the maxima.
    fn worst_verdict(&self) -> Index<'s> {
        self.shader.index(self.tile.lines())
    }

    /// Shares the positions below `count` out among the threads.
    fn for_each_below(&self, count: usize, visit: impl Fn(Index<'s>)) {
        for first in (0..count).step_by(self.thread.bound()) {
            let place = (self.thread + first).clamped(count);
            self.shader.when(place.inside, || visit(place.at));
        }
    }
}
