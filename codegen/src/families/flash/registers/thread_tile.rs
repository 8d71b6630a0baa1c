//! A thread's share of the two products, whose factors pass through workgroup memory.
//!
//! Both products have the tile's resident rows as their rows. The columns are the block's streamed
//! rows in the first, and the result's features in the second. Each of a thread's registers is a
//! quad of four resident rows in one column, and a list of them goes column by column:
//!
//! ```text
//! registers[column * row_quads + row_quad]
//! ```

use super::tiling::{TEAM_COLUMNS, TEAM_SIZE, TeamTiling, TileShape};
use crate::evaluate::Evaluator;
use crate::families::flash::causal::{self, BlockRange};
use crate::families::flash::operand::{Element, Operand};
use crate::families::flash::problem::{Factors, Problem};
use crate::families::panel::{Panel, PanelQuads, multiply};
use crate::families::team::Team;
use crate::shader::{Index, Val, Var, quad_of, splat};

/// Over more streamed rows than this, each block is summed apart and then added to the total. That
/// bounds the rounding error, and costs a second set of registers.
const LONGEST_CHAIN: usize = 1024;

pub struct ThreadTile<'a, 's> {
    pub values: &'a Evaluator<'s>,
    pub tiling: TeamTiling,
    pub team: Team<'s>,
    pub batch: Index<'s>,
    /// The workgroup's first resident row.
    pub first_row: Index<'s>,
    /// The workgroup's first feature of the result.
    pub first_feature: Index<'s>,
    /// The team's quads among the tile's rows.
    rows: PanelQuads<'s>,
    /// One step of the left factor: the resident operand, and later the weights.
    resident_panel: Panel<'s>,
    /// One step of the right factor: the streamed operand, and later the summed one.
    streamed_panel: Panel<'s>,
}

impl<'a, 's> ThreadTile<'a, 's> {
    /// Workgroups are numbered by tile, then by batch, and then by slice of features.
    pub fn new(
        values: &'a Evaluator<'s>,
        problem: &Problem,
        tiling: TeamTiling,
        subgroup: Option<usize>,
        group: Index<'s>,
        thread: Index<'s>,
    ) -> Self {
        let slices = tiling.feature_slices;
        let step_depth = tiling.shape.step_depth;
        let tile = (group / slices / problem.batch).hint("tile");
        let first_row = causal::first_row_of_tile(problem, tile, tiling.tile_rows());
        let batch = (group / slices % problem.batch).hint("batch");
        let first_feature = (group % slices).hint("feature_slice") * tiling.features;
        let resident_panel = Panel::new("resident", tiling.tile_rows(), step_depth, thread);
        let streamed_panel = Panel::new("streamed", tiling.most_columns(), step_depth, thread);
        let team = Team::consecutive(thread, TEAM_SIZE, subgroup);
        let rows = resident_panel.quads(team.number().hint("team"), tiling.teams());
        ThreadTile {
            values,
            tiling,
            team,
            batch,
            first_row,
            first_feature,
            rows,
            resident_panel,
            streamed_panel,
        }
    }

    /// The resident row in a lane of one of the team's quads of rows.
    pub fn resident_row(&self, row_quad: usize, lane: usize) -> Index<'s> {
        self.first_row + self.rows.quads[row_quad] * 4 + lane
    }

    /// This thread's quads among the `columns` of a product.
    pub fn column_quads(&self, columns: usize) -> Vec<Index<'s>> {
        self.columns(columns).quads
    }

    /// The registers that hold this thread's share of a product with `columns`.
    pub fn registers(&self, columns: usize) -> usize {
        columns / TEAM_SIZE * self.tiling.shape.row_quads
    }

    /// The first product: the dots of the resident rows and the block from the row `block_start`.
    pub fn dots(
        &self,
        stem: &'static str,
        factors: Factors,
        block_start: Index<'s>,
    ) -> Vec<Val<'s>> {
        let shader = self.values.shader;
        let TileShape { block_rows, step_depth, .. } = self.tiling.shape;
        let Factors { resident, streamed } = factors;
        let dots = shader.zero_quads(stem, self.registers(block_rows));
        let block = self.columns(block_rows);
        shader.repeat("step", resident.width.div_ceil(step_depth), |step| {
            shader.comment("Copy one step of features of both factors to workgroup memory.");
            let load_step = |panel: Panel<'s>, operand: Operand, first_row: Index<'s>| {
                self.keep_all(panel.fetch(operand.is_row_major, |row, k| {
                    let column = step * step_depth + k;
                    let element = Element { batch: self.batch, row: first_row + row, column };
                    let value = operand.load_clamped(self.values, element);
                    column.clamped(operand.width).inside.select(value, shader.float(0.0))
                }))
            };
            let resident_quads = load_step(self.resident_panel, resident, self.first_row);
            let streamed_quads = load_step(block.panel, streamed, block_start);
            shader.barrier();
            self.resident_panel.put(resident.is_row_major, resident_quads);
            block.panel.put(streamed.is_row_major, streamed_quads);
            shader.barrier();
            self.add_outer_products(&dots, &block);
        });
        dots.iter().map(Var::get).collect()
    }

    /// The second product: adds the block's rows of `summed`, times their `weights`, to `sums`.
    pub fn add_weighted_rows(
        &self,
        sums: &[Var<'s>],
        weights: &[Val<'s>],
        summed: Operand,
        block_start: Index<'s>,
    ) {
        let shader = self.values.shader;
        let TileShape { block_rows, step_depth, .. } = self.tiling.shape;
        let features = self.columns(self.tiling.features);
        let is_long = summed.rows.nominal() > LONGEST_CHAIN;
        let block_sums = is_long.then(|| shader.zero_quads("block_sum", sums.len()));
        // This product sums over the operand's rows, and the first over its columns.
        let is_k_major = !summed.is_row_major;
        for step_start in (0..block_rows).step_by(step_depth) {
            let step_end = step_start + step_depth;
            shader.comment(format!(
                "Add rows {step_start}..{step_end} of the block, times their weights."
            ));
            let summed_quads = self.keep_all(features.panel.fetch(is_k_major, |feature, k| {
                let row = block_start + k + step_start;
                let column = self.first_feature + feature;
                let element = Element { batch: self.batch, row, column };
                let value = summed.load_clamped(self.values, element);
                row.clamped(summed.rows).inside.select(value, shader.float(0.0))
            }));
            shader.barrier();
            self.put_weights(weights, step_start);
            features.panel.put(is_k_major, summed_quads);
            shader.barrier();
            let accumulators = block_sums.as_deref().unwrap_or(sums);
            self.add_outer_products(accumulators, &features);
        }
        for (sum, block_sum) in sums.iter().zip(block_sums.iter().flatten()) {
            sum.update(|sum| sum + block_sum.get());
        }
    }

    /// Sets `sums` to NaN in each feature of `summed` that is not finite in some `skipped` block,
    /// and to zero in the others. [`causal`] says why.
    pub fn poison(&self, sums: &[Var<'s>], summed: Operand, skipped: &[BlockRange<'s>]) {
        let shader = self.values.shader;
        let TileShape { row_quads, block_rows, .. } = self.tiling.shape;
        let teams = self.tiling.teams();
        let PanelQuads { panel, quads: feature_quads } = self.columns(self.tiling.features);
        shader.comment("Blocks that are skipped add zero times their values, which may be NaN.");
        let zero = splat(shader.float(0.0).opaque().hint("zero"));
        let poisons = shader.zero_quads("poison", feature_quads.len());
        // The teams take a block's rows in turn.
        for skipped in skipped {
            shader.repeat_until("skipped", skipped.count, |trip| {
                let block_start = (skipped.first + trip) * block_rows;
                for turn in 0..block_rows / teams {
                    let row = block_start + self.team.number() + turn * teams;
                    for (poison, &quad) in poisons.iter().zip(&feature_quads) {
                        let features = quad_of(|lane| {
                            let column = self.first_feature + quad * 4 + lane;
                            summed.load_clamped(
                                self.values,
                                Element { batch: self.batch, row, column },
                            )
                        });
                        poison.update(|poison| features.fma(zero, poison));
                    }
                }
            });
        }

        for (number, quad_sums) in sums.chunks(4 * row_quads).enumerate() {
            let of_this_team = poisons[number].get();
            let total = panel
                .total(self.team.number(), teams, feature_quads[number], of_this_team)
                .hint("poison");
            for (register, sum) in quad_sums.iter().enumerate() {
                sum.set(splat(total.lane(register / row_quads)).hint("poison"));
            }
        }
    }

    /// Writes the weights of the block's rows from `step_start` to the resident panel.
    ///
    /// A step's rows are one quad of columns from each of a few neighbouring members of every team.
    fn put_weights(&self, weights: &[Val<'s>], step_start: usize) {
        let TileShape { row_quads, step_depth, .. } = self.tiling.shape;
        let first_member = step_start % TEAM_COLUMNS / 4;
        let quad_in_step = self.team.member().within(first_member, step_depth / 4);
        let registers_per_quad = 4 * row_quads;
        let first_register = step_start / TEAM_COLUMNS * registers_per_quad;
        let step_weights = &weights[first_register..][..registers_per_quad];
        self.values.shader.when(quad_in_step.inside, || {
            for (register, &weight) in step_weights.iter().enumerate() {
                let k = quad_in_step.at * 4 + register / row_quads;
                self.resident_panel.set(k, self.rows.quads[register % row_quads], weight);
            }
        });
    }

    /// The streamed panel as the right factor of a product with `count` columns.
    fn columns(&self, count: usize) -> PanelQuads<'s> {
        self.streamed_panel.narrowed(count).quads(self.team.member(), TEAM_SIZE)
    }

    /// Multiplies the step that is in the panels.
    fn add_outer_products(&self, sums: &[Var<'s>], columns: &PanelQuads<'s>) {
        self.values.shader.comment("Accumulate this thread's outer products.");
        // The registers hold the product transposed: quads of rows, for each single column.
        multiply(sums, columns, &self.rows);
    }

    /// Issues the loads of `quads` here, so that they are under way during the next barrier.
    fn keep_all(&self, quads: Vec<Val<'s>>) -> Vec<Val<'s>> {
        quads.into_iter().map(|quad| self.values.shader.keep(quad.hint("loaded"))).collect()
    }
}
