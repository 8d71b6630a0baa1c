//! A kernel for each operand before a large product. It finds each line's exact scale, and may
//! convert the operand to f16 once for all tiles.
//!
//! ```text
//! for each four lines, by a team of threads:
//!     find each line's greatest magnitude, and store its scale
//!     if converting: scale and round each element, and store it
//! ```

use super::tiling::{FragmentTiling, Prepass};
use crate::evaluate::Evaluator;
use crate::families::matmul::grid::WorkgroupTile;
use crate::families::matmul::product::{Element, Factor, Operand, Product};
use crate::families::team::{TEAMS_IN_A_CACHE_LINE, TEAMS_IN_A_SECTOR, Team};
use crate::shader::{F32, Index, Kind, Val, quad_of};
use crate::work::{Launch, SMALLEST_WORKGROUP, Work};
use crate::{Refusal, Slot};
use gradloom_ir::DType;
use std::array::from_fn;

/// The squares of four lines by four depths that a thread can keep in registers between measuring
/// and converting. With more it reads them twice.
const HELD_SQUARES: usize = 2;

/// What the prepass leaves in scratch memory.
pub struct Prepared<'p> {
    product: &'p Product,
    step_depth: usize,
    /// The depth, with zeros up to the end of the last step.
    depth: usize,
    /// For each batch, the scales of the rows and then those of the columns.
    scales: Slot,
    /// A and then B as f16, by batch, step, line and k, so that a tile's step lies together.
    converted: Option<Slot>,
}

impl<'p> Prepared<'p> {
    /// Adds the prepass's kernels.
    pub fn new(
        work: &Work<'_>,
        product: &'p Product,
        tiling: FragmentTiling,
        depth: usize,
    ) -> Result<Prepared<'p>, Refusal> {
        let lines = product.batch * (product.rows + product.columns);
        let scales = work.scratch(DType::U32, lines)?;
        let converts = tiling.prepass == Prepass::Convert;
        let converted = converts.then(|| work.scratch(DType::F16, lines * depth)).transpose()?;
        let prepared =
            Prepared { product, step_depth: tiling.step_depth(), depth, scales, converted };
        for operand in &product.operands {
            prepared.add_kernel(work, operand)?;
        }
        Ok(prepared)
    }

    /// The scale of a line of a tile.
    pub fn scale<'s>(
        &self,
        tile: &WorkgroupTile<'s>,
        operand: &Operand,
        line: Index<'s>,
    ) -> Val<'s> {
        let shader = line.shader();
        let Element { batch, line, .. } = tile.element(operand, line, shader.index(0));
        shader.storage(self.scales, Kind::U32).load(self.scale_offset(operand, batch, line))
    }

    /// A quad of a line in one step of a tile, if the operand has been converted.
    pub fn converted_quad<'s>(
        &self,
        tile: &WorkgroupTile<'s>,
        operand: &Operand,
        step: Index<'s>,
        line: Index<'s>,
        quad: Index<'s>,
    ) -> Option<Val<'s>> {
        let memory = line.shader().storage(self.converted?, Kind::F16);
        let first = tile.element(operand, line, step * self.step_depth);
        let first = self.converted_offset(operand, first);
        Some(quad_of(|lane| memory.load(first + quad * 4 + lane)))
    }

    /// How many lines of each batch come before an operand's.
    fn lines_before(&self, operand: &Operand) -> usize {
        match operand.factor {
            Factor::A => 0,
            Factor::B => self.product.rows,
        }
    }

    fn scale_offset<'s>(&self, operand: &Operand, batch: Index<'s>, line: Index<'s>) -> Index<'s> {
        batch * (self.product.rows + self.product.columns) + self.lines_before(operand) + line
    }

    fn converted_offset<'s>(&self, operand: &Operand, at: Element<'s>) -> Index<'s> {
        let steps = self.depth / self.step_depth;
        let row = (at.batch * steps + at.k / self.step_depth) * operand.lines() + at.line;
        let start = self.product.batch * self.lines_before(operand) * self.depth;
        row * self.step_depth + at.k % self.step_depth + start
    }

    fn add_kernel(&self, work: &Work<'_>, operand: &Operand) -> Result<(), Refusal> {
        let target = work.job.target;
        let line_quads = operand.line_count.div_ceil(4);
        let has_many_lines = self.product.lengths.batch.nominal() * line_quads.nominal()
            >= TEAMS_IN_A_CACHE_LINE * work.enough_groups();
        let interleaved = match operand.is_k_major {
            true => 1,
            false if has_many_lines => TEAMS_IN_A_CACHE_LINE,
            false => TEAMS_IN_A_SECTOR,
        };
        let wanted = (self.depth / 4).div_ceil(HELD_SQUARES).next_power_of_two();
        let team_size = wanted.min(target.threads / interleaved);
        let threads = (team_size * interleaved).max(SMALLEST_WORKGROUP);
        let teams = threads / team_size;
        let groups = line_quads.div_ceil(teams);
        let lines_name = operand.factor.lines_name();
        let launch = Launch {
            name: if self.converted.is_some() { "convert" } else { "measure" },
            summary: format!("the {lines_name} of {}, {team_size} threads for four", self.product),
            groups: groups.get() * self.product.batch,
            threads,
        };
        work.kernel(launch, |values, group, thread| {
            let team = Team::strided(thread, team_size, interleaved, target.subgroup);
            let batch = group / groups;
            let quad = group % groups * teams + team.number();
            // A line past the last repeats another, and so stores the same values again.
            let lines = from_fn(|lane| (quad * 4 + lane).clamped(operand.line_count).at);
            self.generate(values, operand, &team, batch, lines);
        })
    }

    /// The work of one team.
    fn generate<'s>(
        &self,
        values: &Evaluator<'s>,
        operand: &Operand,
        team: &Team<'s>,
        batch: Index<'s>,
        lines: [Index<'s>; 4],
    ) {
        let shader = values.shader;
        let quads = self.depth / 4;
        let turns = quads.div_ceil(team.size());
        let is_held = turns <= HELD_SQUARES;
        // Members that are left over in the last turn repeat the last quad.
        let first_k = |turn: Index<'s>| {
            let before = turn * team.size();
            (team.member() + before).clamped(quads).at * 4
        };
        let load = |line, turn| {
            quad_of(|lane| operand.value(values, Element { batch, line, k: first_k(turn) + lane }))
        };

        // `max` leaves a NaN out of the scale. The product's own arithmetic passes it on.
        shader.comment("Find the greatest magnitude in each of four lines.");
        let greatest = shader.vars("greatest", &[shader.float(0.0); 4]);
        shader.repeat_or_unroll("turn", turns, is_held, |turn| {
            greatest.update(|lane, old| {
                load(lines[lane], turn).abs().lanes().into_iter().fold(old, Val::max)
            });
        });
        let greatest = team.combine_lanes("greatest", &greatest.get(), Val::max);
        let scale_for = |greatest: Val<'s>| greatest.bitcast(Kind::U32).library("scale_for", &[]);
        let scales =
            shader.keep_lanes("scales", &Vec::from_iter(greatest.into_iter().map(scale_for)));
        shader.when(team.member().is_zero(), || {
            let memory = shader.storage(self.scales, Kind::U32);
            for (&line, &scale) in lines.iter().zip(&scales) {
                memory.store(self.scale_offset(operand, batch, line), scale);
            }
        });

        let Some(converted) = self.converted else { return };
        shader.comment("Scale the lines, and store them as f16.");
        let memory = shader.storage(converted, Kind::F16);
        shader.repeat_or_unroll("turn", turns, is_held, |turn| {
            for (&line, &scale) in lines.iter().zip(&scales) {
                let scaled = load(line, turn) * shader.library("scale_factor", F32, &[scale]);
                let at = self.converted_offset(operand, Element { batch, line, k: first_k(turn) });
                memory.store(at / 4, scaled.convert(Kind::F16));
            }
        });
    }
}
