//! The loop over blocks, the step from products to weights, and the stores.
//!
//! Lists of registers are in the order that [`super::thread_tile`] describes.

use super::thread_tile::ThreadTile;
use super::tiling::TileShape;
use crate::families::flash::causal::Blocks;
use crate::families::flash::epilogue::{Epilogue, ResultQuad};
use crate::families::flash::hidden::{End, is_worth_a_search};
use crate::families::flash::problem::Problem;
use crate::families::flash::scores::{RowPair, Score, bias_alone, gradient_weight, score};
use crate::families::flash::softmax::OnlineSoftmax;
use crate::families::team::tree;
use crate::shader::{Index, Val, Var, quad_of};
use std::array;

/// What a thread carries from block to block.
struct MainLoop<'a, 's> {
    tile: &'a ThreadTile<'a, 's>,
    problem: &'a Problem,
    /// The thread's share of the result. The statistics have none.
    sums: Vec<Var<'s>>,
    /// One for each of the team's quads of rows. A gradient has none.
    softmaxes: Vec<OnlineSoftmax<'a, 's>>,
}

pub fn generate(tile: &ThreadTile<'_, '_>, problem: &Problem, is_software: bool) {
    let shader = tile.values.shader;
    let tiling = tile.tiling;
    let TileShape { row_quads, block_rows, .. } = tiling.shape;

    shader.comment("This thread's state. Each vector holds four resident rows.");
    let sum_count = if problem.summed.is_some() { tile.registers(tiling.features) } else { 0 };
    let sums = shader.zero_quads("sum", sum_count);
    let softmax_count = if problem.is_gradient() { 0 } else { row_quads };
    let softmaxes = (0..softmax_count).map(|_| OnlineSoftmax::new(&tile.team, problem)).collect();
    let state = MainLoop { tile, problem, sums, softmaxes };

    let all_blocks = problem.streamed_rows().div_ceil(block_rows);
    let Blocks { mut visible, skipped } =
        Blocks::of_tile(problem, tile.first_row, tiling.tile_rows(), block_rows);
    let mut skipped = Vec::from_iter(skipped);
    if problem.mask.is_some() && !problem.is_gradient() && is_worth_a_search(problem, is_software) {
        for end in [End::Last, End::First] {
            visible = visible.trimmed(end, all_blocks, |block| state.sees_any(block * block_rows));
        }
        skipped = visible.others(all_blocks).into();
    }
    if let Some(summed) =
        problem.summed.filter(|_| !skipped.is_empty() && !problem.attention.finite)
    {
        tile.poison(&state.sums, summed, &skipped);
    }
    shader.comment("The main loop, over the blocks of streamed rows that the tile can see.");
    shader.repeat_until("block", visible.count.likely(), |trip| {
        let block_start =
            (visible.first + trip).val().assume_below(all_blocks.bound()) * block_rows;
        shader.comment("The dots of queries and keys.");
        let products = tile.dots("product", problem.scores, block_start);
        let weights = match problem.is_gradient() {
            true => state.gradient_weights(block_start, &products),
            false => state.softmax_weights(block_start, &products),
        };
        if let Some(summed) = problem.summed {
            tile.add_weighted_rows(&state.sums, &weights, summed, block_start);
        }
    });
    match problem.summed {
        Some(_) => state.store_sums(),
        None => state.store_statistics(),
    }
}

impl<'s> MainLoop<'_, 's> {
    /// The rows whose product is in a lane of one of the thread's registers of scores.
    fn pair(&self, block_start: Index<'s>, register: usize, lane: usize) -> RowPair<'s> {
        let TileShape { row_quads, block_rows, .. } = self.tile.tiling.shape;
        let column = register / row_quads;
        let column_quad = self.tile.column_quads(block_rows)[column / 4];
        RowPair {
            batch: self.tile.batch,
            resident: self.tile.resident_row(register % row_quads, lane).hint("resident_row"),
            streamed: (block_start + column_quad * 4 + column % 4).hint("streamed_row"),
        }
    }

    /// Whether any of the thread's scores in a block is visible.
    fn sees_any(&self, block_start: Index<'s>) -> Val<'s> {
        let scores = 0..4 * self.tile.registers(self.tile.tiling.shape.block_rows);
        let pairs = scores.map(|at| self.pair(block_start, at / 4, at % 4));
        let each = pairs.map(|pair| bias_alone(self.tile.values, self.problem, pair).is_visible);
        tree(&Vec::from_iter(each), &|a, b| (a | b).hint("counts"))
    }

    /// The block's weights by the online softmax, which also rescales the sums.
    fn softmax_weights(&self, block_start: Index<'s>, products: &[Val<'s>]) -> Vec<Val<'s>> {
        let row_quads = self.tile.tiling.shape.row_quads;
        let scores_in = |register: usize| -> [Score<'s>; 4] {
            array::from_fn(|lane| {
                let pair = self.pair(block_start, register, lane);
                score(self.tile.values, self.problem, pair, products[register].lane(lane))
            })
        };
        let mut weights_by_row_quad = Vec::new();
        for (row_quad, softmax) in self.softmaxes.iter().enumerate() {
            let registers = (row_quad..products.len()).step_by(row_quads);
            let scores: Vec<_> = registers.map(scores_in).collect();
            let absorbed = softmax.absorb(&scores);
            for sum in self.sums.iter().skip(row_quad).step_by(row_quads) {
                sum.update(|sum| sum * absorbed.rescale);
            }
            weights_by_row_quad.push(absorbed.weights);
        }
        (0..products.len())
            .map(|register| weights_by_row_quad[register % row_quads][register / row_quads])
            .collect()
    }

    /// The block's weights in a gradient, from the saved statistics.
    fn gradient_weights(&self, block_start: Index<'s>, products: &[Val<'s>]) -> Vec<Val<'s>> {
        let values = self.tile.values;
        let cotangents = self.problem.cotangents.map(|factors| {
            values.shader.comment("The dots of the result's cotangents and the values.");
            self.tile.dots("cotangent", factors, block_start)
        });
        values.shader.comment("Recompute the weights from the saved statistics.");
        let weight = |register: usize, lane: usize| {
            let pair = self.pair(block_start, register, lane);
            let cotangent = cotangents.as_ref().map(|cotangents| cotangents[register].lane(lane));
            gradient_weight(values, self.problem, pair, products[register].lane(lane), cotangent)
        };
        (0..products.len())
            .map(|register| values.shader.define("weight", quad_of(|lane| weight(register, lane))))
            .collect()
    }

    /// The registers hold quads of rows and the result takes quads of features, so each 4x4 square
    /// is transposed on the way.
    fn store_sums(&self) {
        let tile = self.tile;
        let row_quads = tile.tiling.shape.row_quads;
        tile.values.shader.comment("Store the result, four features of one row at a time.");
        let epilogue = Epilogue::new(tile.values, self.problem);
        let normalisers: Vec<_> = self.softmaxes.iter().map(OnlineSoftmax::normalisers).collect();
        let feature_quads = tile.column_quads(tile.tiling.features);
        for (&feature_quad, sums) in feature_quads.iter().zip(self.sums.chunks(4 * row_quads)) {
            for row_quad in 0..row_quads {
                for lane in 0..4 {
                    let sum_of = |feature: usize| sums[feature * row_quads + row_quad].get();
                    let mut result = quad_of(|feature| sum_of(feature).lane(lane));
                    if let Some(normalisers) = normalisers.get(row_quad) {
                        result = result * normalisers.lane(lane);
                    }
                    let row = tile.resident_row(row_quad, lane);
                    let quad = (tile.first_feature / 4 + feature_quad).hint("feature_quad");
                    epilogue
                        .store(ResultQuad { batch: tile.batch, row, quad }, result.hint("result"));
                }
            }
        }
    }

    fn store_statistics(&self) {
        let tile = self.tile;
        tile.values.shader.comment("Store each row's maximum, and one over its sum.");
        let epilogue = Epilogue::new(tile.values, self.problem);
        // A row has one quad, so the epilogue drops the stores of all members but the first.
        let quad = tile.team.member();
        for (row_quad, softmax) in self.softmaxes.iter().enumerate() {
            for (lane, statistics) in softmax.statistics().into_iter().enumerate() {
                let row = tile.resident_row(row_quad, lane);
                epilogue.store(
                    ResultQuad { batch: tile.batch, row, quad },
                    statistics.hint("statistics"),
                );
            }
        }
    }
}
