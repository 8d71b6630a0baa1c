//! The greatest magnitude of each feature of a summed operand, over all its rows.
//!
//! Sums stay in fragments from block to block, so all blocks must scale a feature alike. Where an
//! entry of the batch has few tiles, each workgroup reads the operand for itself first. Otherwise a
//! kernel measures it once, in chunks of rows, and each workgroup reads only the chunks' maxima.
//!
//! Magnitudes are compared by their bits, so a feature with an infinity or a NaN has that for its
//! greatest. It then makes every sum of the feature infinite or NaN, as it would unfused, even if
//! it lies in a block that the kernel skips.

use super::copying::Copying;
use super::scales::{is_finite, power_above};
use super::tiling::SubgroupTiling;
use crate::evaluate::Evaluator;
use crate::families::flash::operand::Operand;
use crate::families::flash::problem::Problem;
use crate::shader::{Index, Kind, Length, Memory, U32, Val, pack, quad_of, splat};
use crate::work::{Launch, Work};
use crate::{Refusal, Slot};
use gradloom_ir::DType;

/// With more tiles than this, reading the operand in each costs more than a dispatch does.
const MOST_TILES_THAT_MEASURE: usize = 4;
/// The rows that one workgroup of the measuring kernel reads.
const CHUNK_ROWS: usize = 128;
/// The rows that a thread loads before it waits for any.
const ROWS_IN_FLIGHT: usize = 8;

/// An operand's maxima in workgroup memory, as bits.
#[derive(Clone, Copy)]
pub struct ColumnMaxima<'s>(Memory<'s>);

/// Each measured operand, with its maxima.
pub struct Measured<'s>(pub Vec<(Operand, ColumnMaxima<'s>)>);

/// Which operands are measured, and by which kernel.
pub struct Measurement {
    operands: Vec<Operand>,
    tiling: SubgroupTiling,
    /// The maxima of each chunk, by operand, batch, chunk and feature, if a kernel has found them.
    chunk_maxima: Option<Slot>,
    batch: usize,
    rows: Length,
}

impl Measurement {
    /// Adds the measuring kernel, if it pays.
    pub fn new(
        work: &Work<'_>,
        problem: &Problem,
        tiling: SubgroupTiling,
        operands: Vec<Operand>,
    ) -> Result<Measurement, Refusal> {
        let rows = problem.streamed_rows();
        let mut this =
            Measurement { operands, tiling, chunk_maxima: None, batch: problem.batch.get(), rows };
        let is_short = rows.nominal() <= CHUNK_ROWS
            || tiling.tiles(problem).nominal() <= MOST_TILES_THAT_MEASURE;
        if this.operands.is_empty() || is_short {
            return Ok(this);
        }
        let slot = work.scratch(DType::U32, this.start_of(this.operands.len()))?;
        this.chunk_maxima = Some(slot);
        let launch = Launch {
            name: "measure",
            summary: format!(
                "the features of {} x {} rows, in chunks of {CHUNK_ROWS}",
                this.batch,
                rows.get()
            ),
            groups: this.batch * this.chunks(),
            threads: tiling.threads(),
        };
        work.kernel(launch, |values, group, thread| {
            this.measure_chunk(values, slot, group, thread)
        })?;
        Ok(this)
    }

    /// The workgroup memory for the maxima of `operands`.
    pub fn bytes(operands: &[Operand], tiling: SubgroupTiling) -> usize {
        operands.iter().map(|&operand| tiling.padded_width(operand) * DType::U32.size()).sum()
    }

    /// Each operand with its maxima in one entry of the batch. It has barriers.
    pub fn maxima<'s>(
        &self,
        values: &Evaluator<'s>,
        batch: Index<'s>,
        thread: Index<'s>,
    ) -> Measured<'s> {
        let shader = values.shader;
        shader.comment("Find the greatest magnitude of each feature.");
        let maxima = match self.chunk_maxima {
            None => self.greatest(thread, self.rows, |number, copying, row| {
                magnitudes(copying.load(values, self.operands[number], batch, row))
            }),
            Some(slot) => self.greatest(thread, self.chunks().into(), |number, copying, chunk| {
                let memory = shader.storage(slot, Kind::U32);
                let start = self.chunk_start(number, batch * self.chunks() + chunk);
                let load = |&quad: &Index<'s>| quad_of(|lane| memory.load(start + quad * 4 + lane));
                copying.quads.iter().map(load).collect()
            }),
        };
        Measured(self.operands.iter().copied().zip(maxima).collect())
    }

    /// If the rows vary, they are a power of two, so that size classes with one tiling share the
    /// main kernel. A chunk past the last row reads that row again.
    fn chunks(&self) -> usize {
        let chunks = self.rows.nominal().div_ceil(CHUNK_ROWS);
        if self.rows.varies() { chunks.next_power_of_two() } else { chunks }
    }

    fn width(&self, number: usize) -> usize {
        self.tiling.padded_width(self.operands[number])
    }

    /// Where the chunks of the operand `number` start in scratch memory.
    fn start_of(&self, number: usize) -> usize {
        self.batch * self.chunks() * (0..number).map(|before| self.width(before)).sum::<usize>()
    }

    /// Where one of them starts, counting through the whole batch.
    fn chunk_start<'s>(&self, number: usize, chunk: Index<'s>) -> Index<'s> {
        chunk * self.width(number) + self.start_of(number)
    }

    /// One workgroup of the measuring kernel.
    fn measure_chunk<'s>(
        &self,
        values: &Evaluator<'s>,
        slot: Slot,
        group: Index<'s>,
        thread: Index<'s>,
    ) {
        let shader = values.shader;
        let batch = (group / self.chunks()).hint("batch");
        let first_row = (group % self.chunks()).hint("chunk") * CHUNK_ROWS;
        shader.comment("Find the greatest magnitude of each feature in this chunk.");
        let maxima = self.greatest(thread, CHUNK_ROWS.into(), |number, copying, row| {
            magnitudes(copying.load(values, self.operands[number], batch, first_row + row))
        });
        shader.comment("Store them.");
        for (number, maxima) in maxima.into_iter().enumerate() {
            let quad = thread.clamped(self.width(number) / 4);
            shader.when(quad.inside, || {
                let at = self.chunk_start(number, group) / 4 + quad.at;
                shader.storage(slot, Kind::U32).store(at, maxima.bits(quad.at));
            });
        }
    }

    /// The maxima over so many `rows` for each operand. `load` gives a thread's bits of one row.
    fn greatest<'s>(
        &self,
        thread: Index<'s>,
        rows: Length,
        load: impl Fn(usize, &Copying<'s>, Index<'s>) -> Vec<Val<'s>>,
    ) -> Vec<ColumnMaxima<'s>> {
        let shader = thread.shader();
        let numbers = 0..self.operands.len();
        let cleared = |number| {
            let memory = shader.shared("maxima", U32, self.width(number));
            for first in (0..self.width(number)).step_by(thread.bound()) {
                let feature = (thread + first).clamped(self.width(number));
                shader.when(feature.inside, || memory.store(feature.at, shader.word(0)));
            }
            ColumnMaxima(memory)
        };
        let all = Vec::from_iter(numbers.clone().map(cleared));
        shader.barrier();
        for (number, ColumnMaxima(memory)) in numbers.zip(&all) {
            let copying = Copying::new(thread, self.width(number), self.tiling.units.subgroup);
            let zeros = splat(shader.word(0));
            let own = Vec::from_iter(copying.quads.iter().map(|_| shader.var("greatest", zeros)));
            let turns = rows.div_ceil(copying.teams);
            let at_once =
                if turns.varies() { ROWS_IN_FLIGHT } else { turns.get().min(ROWS_IN_FLIGHT) };
            shader.repeat("round", turns.div_ceil(at_once), |round| {
                for turn in 0..at_once {
                    let row = (round * at_once + turn) * copying.teams + copying.team.number();
                    let loaded = load(number, &copying, row.clamped(rows).at);
                    for (greatest, bits) in own.iter().zip(loaded) {
                        greatest.update(|greatest| greatest.max(bits));
                    }
                }
            });
            shader.when(copying.team.number().clamped(rows).inside, || {
                for (&quad, greatest) in copying.quads.iter().zip(&own) {
                    (0..4)
                        .for_each(|lane| memory.raise(quad * 4 + lane, greatest.get().lane(lane)));
                }
            });
        }
        shader.barrier();
        all
    }
}

/// The distinct operands whose features a kernel needs the maxima of: those that it sums, and the
/// streamed factor of the scores if it weighs a bias against them.
pub fn measured(problems: &[Problem], tiling: SubgroupTiling) -> Vec<Operand> {
    let first = &problems[0];
    let bounded = (tiling.searches && first.bias.is_some()).then_some(first.scores.streamed);
    let mut operands = Vec::new();
    for operand in problems.iter().filter_map(|problem| problem.summed).chain(bounded) {
        if !operands.contains(&operand) {
            operands.push(operand);
        }
    }
    operands
}

/// The bits of each quad without their signs.
fn magnitudes<'s>(quads: Vec<[Val<'s>; 4]>) -> Vec<Val<'s>> {
    let unsigned = |value: Val<'s>| value.bitcast(Kind::U32) & value.shader.word(u32::MAX >> 1);
    quads.into_iter().map(|lanes| pack(lanes.map(unsigned))).collect()
}

impl<'s> Measured<'s> {
    pub fn of(&self, operand: Operand) -> Option<ColumnMaxima<'s>> {
        self.0.iter().find(|(own, _)| *own == operand).map(|&(_, maxima)| maxima)
    }
}

impl<'s> ColumnMaxima<'s> {
    /// The greatest magnitudes of a quad of features.
    pub fn quad(self, quad: Index<'s>) -> Val<'s> {
        self.bits(quad).bitcast(Kind::F32)
    }

    /// Their powers. A feature that is not finite has its infinity or NaN instead.
    pub fn powers(self, quad: Index<'s>) -> Val<'s> {
        let maxima = self.quad(quad);
        let power = |greatest: Val<'s>| is_finite(greatest).select(power_above(greatest), greatest);
        quad.shader().define("column_powers", quad_of(|lane| power(maxima.lane(lane))))
    }

    fn bits(self, quad: Index<'s>) -> Val<'s> {
        quad_of(|lane| self.0.read("greatest", quad * 4 + lane))
    }
}
