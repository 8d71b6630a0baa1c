//! The kernel's steps: the resident fragments, the loop over blocks, and the stores.

use super::columns::{ColumnMaxima, Measured, Measurement};
use super::exchange::{FragmentExchange, LeftFragments, RowQuads};
use super::fallback::CheckedEpilogue;
use super::product::{Multiplier, Sums};
use super::scales::{Scales, UNSCALE, factor_into_f16};
use super::skipping::Search;
use super::stream::Stream;
use super::tiling::SubgroupTiling;
use super::weights::{LazyPowers, LazySoftmax, Rescaling, UNSCALE_SUMS};
use crate::evaluate::Evaluator;
use crate::families::flash::causal::{self, BlockRange, Blocks};
use crate::families::flash::epilogue::ResultQuad;
use crate::families::flash::operand::{Element, Operand};
use crate::families::flash::problem::Problem;
use crate::families::flash::scores::{Recalled, RowPair, Score, score};
use crate::shader::{Index, Place, Val, quad_of};
use crate::work::MatrixUnits;
use std::array;

/// One thread's view of its workgroup.
pub struct MainLoop<'a, 's> {
    values: &'a Evaluator<'s>,
    /// What the kernel computes from its scores. The first has all the factors.
    problems: &'a [Problem],
    tiling: SubgroupTiling,
    thread: Index<'s>,
    exchange: FragmentExchange<'s>,
    multiplier: Multiplier<'s>,
    scales: Scales<'s>,
    batch: Index<'s>,
    /// The workgroup's first resident row.
    first_row: Index<'s>,
    /// This thread's resident rows: those in its subgroup's first row fragment, and then the next.
    rows: Vec<Index<'s>>,
}

/// A subgroup's rows of a factor, which stay in its registers to the end.
struct Resident<'s> {
    fragments: Vec<LeftFragments<'s>>,
    /// The power of each of this thread's rows.
    powers: Vec<Val<'s>>,
}

/// The scales of the weights, which last from block to block.
enum Weighting<'s> {
    /// Attention and its statistics.
    Softmax(LazySoftmax<'s>),
    /// Each gradient has powers of its own.
    Gradients(Vec<LazyPowers<'s>>),
}

/// A thread's quads of scores in each of its rows.
type Scores<'s> = Vec<Vec<[Score<'s>; 4]>>;

impl<'a, 's> MainLoop<'a, 's> {
    pub fn new(
        values: &'a Evaluator<'s>,
        problems: &'a [Problem],
        tiling: SubgroupTiling,
        group: Index<'s>,
        thread: Index<'s>,
    ) -> Self {
        let problem = &problems[0];
        let MatrixUnits { side, subgroup } = tiling.units;
        // The tiles of one entry run together and share its blocks in the cache, unless the longest
        // of all must start first.
        let by_tile = problem.attention.causal.is_some() || tiling.searches;
        let (batch, tile) = match by_tile {
            true => (group % problem.batch, group / problem.batch),
            false => (group / tiling.tiles(problem), group % tiling.tiles(problem)),
        };
        let first_row = causal::first_row_of_tile(problem, tile.hint("tile"), tiling.tile_rows());
        let exchange = FragmentExchange::new(tiling, thread);
        let subgroup_start = first_row + thread / subgroup * tiling.subgroup_rows();
        let rows_in = |fragment: usize| {
            let start = subgroup_start + fragment * side;
            exchange.rows.iter().map(move |&row| (start + row).hint("resident_row"))
        };
        MainLoop {
            values,
            problems,
            tiling,
            thread,
            rows: (0..tiling.shape.row_fragments).flat_map(rows_in).collect(),
            exchange,
            multiplier: Multiplier::new(values.shader, problem, tiling),
            scales: Scales::new(values.shader),
            batch: batch.hint("batch"),
            first_row,
        }
    }

    pub fn generate(&self, measurement: &Measurement) {
        let MainLoop { values, problems, tiling, batch, thread, .. } = *self;
        let shader = values.shader;
        let problem = &problems[0];
        let block_rows = tiling.block_rows();
        shader.comment("Load the resident rows.");
        let loaded = Vec::from_iter(problem.factors().map(|own| self.load_rows(own.resident)));
        let maxima = measurement.maxima(values, batch, thread);
        let blocks = self.blocks(&loaded[0], &maxima);
        let all_blocks = problem.streamed_rows().div_ceil(block_rows);
        let block_start = |trip: Index<'s>| {
            (blocks.first + trip).clamped(all_blocks).at.hint("block") * block_rows
        };

        let mut stream =
            Stream::new(values, problems, tiling, [batch, thread, block_start(shader.index(0))]);
        for &(operand, maxima) in &maxima.0 {
            stream.scale_features(operand, maxima, &self.scales);
        }
        shader.comment("Scale the resident rows to f16, and keep them as fragments.");
        let factors = problem.factors().zip(&loaded);
        let resident = Vec::from_iter(factors.map(|(own, rows)| self.resident(own.resident, rows)));
        let sums =
            Vec::from_iter(problems.iter().map(|own| Sums::new(self.multiplier, own, tiling)));
        let weighting = self.weighting();

        shader.comment("The main loop, over the blocks of streamed rows that the tile can see.");
        // Were the count constant, a driver could tell that a next block follows; see `stream`.
        let is_single = !all_blocks.varies() && all_blocks.get() <= 1;
        let count = if is_single { blocks.count } else { blocks.count.afresh() };
        shader.repeat_in_copies("block", count.likely(), 1, |trip| {
            let inside = match is_single {
                true => shader.truth(false),
                false => (trip + 1).val().compare("<", count.val()),
            };
            let next = Place { at: block_start(trip + 1), inside };
            stream.bring_factors(next, &self.scales);
            let factors = resident.iter().enumerate();
            let products =
                Vec::from_iter(factors.map(|(at, left)| self.product(left, &stream, at)));
            stream.bring_summed(next);

            let scores = self.scores(block_start(trip), &products[0]);
            let rescaling =
                |at: usize| Rescaling { exchange: &self.exchange, sums: &sums[at], trip };
            let weights = match &weighting {
                Weighting::Softmax(softmax) => vec![softmax.weights(&scores, rescaling(0))],
                Weighting::Gradients(powers) => {
                    let weights = self.gradient_weights(&stream, &scores, products.get(1));
                    let each = powers.iter().zip(&weights).enumerate();
                    each.map(|(at, (powers, own))| powers.scaled(own, rescaling(at), &self.scales))
                        .collect()
                }
            };
            let summed = &stream.blocks[resident.len()..];
            for ((sums, weights), &summed) in sums.iter().zip(&weights).zip(summed) {
                shader.comment("Move the weights from threads to fragments, and multiply.");
                sums.add(&self.fragments(weights, tiling.halves), summed);
            }
        });
        self.store(&weighting, &sums, &maxima);
    }

    /// The blocks that the tile must go through. `resident` is this thread's part of the scores'
    /// first factor.
    fn blocks(&self, resident: &[RowQuads<'s>], maxima: &Measured<'s>) -> BlockRange<'s> {
        let MainLoop { values, tiling, batch, ref exchange, ref rows, .. } = *self;
        let problem = &self.problems[0];
        let causal =
            Blocks::of_tile(problem, self.first_row, tiling.tile_rows(), tiling.block_rows());
        if !tiling.searches {
            return causal.visible;
        }
        let search = Search { values, problem, tiling, exchange, batch, rows };
        let streamed = problem.bias.and(maxima.of(problem.scores.streamed));
        search.needed(causal.visible, streamed.map(|streamed| search.reaches(resident, streamed)))
    }

    fn weighting(&self) -> Weighting<'s> {
        let shader = self.values.shader;
        let problem = &self.problems[0];
        let rows = self.rows.len();
        match problem.is_gradient() {
            true => Weighting::Gradients(
                self.problems.iter().map(|_| LazyPowers::new(shader, rows)).collect(),
            ),
            false => Weighting::Softmax(LazySoftmax::new(
                shader,
                rows,
                problem.attention.may_hide_a_row(),
            )),
        }
    }

    /// This thread's quads of its resident rows of `operand`.
    fn load_rows(&self, operand: Operand) -> Vec<RowQuads<'s>> {
        let fragments = self.tiling.padded_width(operand) / self.tiling.units.side;
        let load_quad = |row, fragment| {
            let quad = quad_of(|lane| {
                let column = self.exchange.column_quad(fragment) * 4 + lane;
                operand.load_or_zero(self.values, Element { batch: self.batch, row, column })
            });
            self.values.shader.define("resident", quad)
        };
        let load_row = |&row| (0..fragments).map(|fragment| load_quad(row, fragment)).collect();
        self.rows.iter().map(load_row).collect()
    }

    fn resident(&self, operand: Operand, rows: &[RowQuads<'s>]) -> Resident<'s> {
        let power = |quads: &RowQuads<'s>| self.scales.row_power(&self.exchange.team, quads);
        let powers = Vec::from_iter(rows.iter().map(power));
        let scaled = Vec::from_iter(rows.iter().zip(&powers).map(|(quads, &power)| {
            quads.iter().map(|&quad| quad * factor_into_f16(power)).collect()
        }));
        Resident { fragments: self.fragments(&scaled, self.tiling.halves_of(operand)), powers }
    }

    /// The subgroup's rows as fragments, from this thread's quads of them.
    fn fragments(&self, rows: &[RowQuads<'s>], halves: usize) -> Vec<LeftFragments<'s>> {
        rows.chunks(self.exchange.rows.len()).map(|few| self.exchange.gather(few, halves)).collect()
    }

    /// This thread's quads of the resident rows times the block's factor `number`, in true scale.
    fn product(
        &self,
        left: &Resident<'s>,
        stream: &Stream<'_, 's>,
        number: usize,
    ) -> Vec<RowQuads<'s>> {
        let shader = self.values.shader;
        let columns = self.tiling.shape.block_fragments;
        shader.comment("Multiply on the matrix units.");
        let sums = self.multiplier.multiply(&left.fragments, stream.blocks[number], columns);

        shader.comment("Move the product from fragments to threads, and undo the scales.");
        let raw = Vec::from_iter(sums.iter().flat_map(|row| self.exchange.scatter(row)));
        let powers = |fragment| stream.row_powers(number, self.exchange.column_quad(fragment));
        let column_powers = Vec::from_iter((0..columns).map(powers));
        let unscaled = |(quads, &power): (RowQuads<'s>, &Val<'s>)| {
            let quads = quads.into_iter().map(|raw| raw * shader.float(UNSCALE));
            quads
                .zip(&column_powers)
                .map(|(raw, &own)| (raw * (own * power)).hint("product"))
                .collect()
        };
        raw.into_iter().zip(&left.powers).map(unscaled).collect()
    }

    /// The row of the block that is in a lane of this thread's quad in the fragment `column`.
    fn row_in_block(&self, column: usize, lane: usize) -> Index<'s> {
        self.exchange.column_quad(column) * 4 + lane
    }

    fn scores(&self, block_start: Index<'s>, products: &[RowQuads<'s>]) -> Scores<'s> {
        let in_quad = |resident, (column, quad): (usize, &Val<'s>)| {
            array::from_fn(|lane| {
                let streamed = (block_start + self.row_in_block(column, lane)).hint("streamed_row");
                let pair = RowPair { batch: self.batch, resident, streamed };
                score(self.values, &self.problems[0], pair, quad.lane(lane))
            })
        };
        let in_row = |(&row, quads): (&Index<'s>, &RowQuads<'s>)| {
            quads.iter().enumerate().map(|quad| in_quad(row, quad)).collect()
        };
        self.rows.iter().zip(products).map(in_row).collect()
    }

    /// Each gradient's weights, from the saved statistics.
    fn gradient_weights(
        &self,
        stream: &Stream<'_, 's>,
        scores: &Scores<'s>,
        cotangents: Option<&Vec<RowQuads<'s>>>,
    ) -> Vec<Vec<RowQuads<'s>>> {
        let values = self.values;
        let first = &self.problems[0];
        values.shader.comment("Recompute the weights from the saved statistics.");
        let columns = 0..self.tiling.shape.block_fragments;
        let streamed = (!first.queries_are_resident()).then(|| {
            let in_quad =
                |column| [0, 1, 2, 3].map(|lane| stream.recalled(self.row_in_block(column, lane)));
            Vec::from_iter(columns.clone().map(in_quad))
        });
        let weight = |problem: &Problem, row: usize, column: usize, lane: usize| {
            let recalled = match &streamed {
                Some(streamed) => streamed[column][lane],
                None => Recalled::load(values, problem, self.batch, self.rows[row]),
            };
            let cotangents = cotangents.filter(|_| problem.cotangents.is_some());
            let cotangent = cotangents.map(|rows| rows[row][column].lane(lane));
            recalled.weight(values, problem, scores[row][column][lane], cotangent)
        };
        let quad = |problem, row, column| {
            values.shader.define("weight", quad_of(|lane| weight(problem, row, column, lane)))
        };
        let in_row =
            |problem, row| columns.clone().map(|column| quad(problem, row, column)).collect();
        let rows = |problem| (0..self.rows.len()).map(|row| in_row(problem, row)).collect();
        self.problems.iter().map(rows).collect()
    }

    fn store(&self, weighting: &Weighting<'s>, sums: &[Sums<'s>], maxima: &Measured<'s>) {
        let shader = self.values.shader;
        let (row_factors, statistics): (Vec<Vec<Val<'s>>>, Vec<Val<'s>>) = match weighting {
            Weighting::Softmax(softmax) => {
                shader.comment("Add up each row's parts.");
                let totals = softmax.totals(&self.exchange, &self.scales);
                let normalisers = totals.iter().map(|row| row.normaliser).collect();
                (vec![normalisers], totals.iter().map(|row| row.statistics).collect())
            }
            Weighting::Gradients(all) => (all.iter().map(LazyPowers::powers).collect(), Vec::new()),
        };
        shader.comment("Find whether any operand of the workgroup was infinite.");
        let met_infinity = self.scales.met_infinity();

        for (number, problem) in self.problems.iter().enumerate() {
            let epilogue = CheckedEpilogue::new(self.values, problem);
            let store = |row, quad, result: Val<'s>| {
                let at = ResultQuad { batch: self.batch, row, quad };
                epilogue.store(at, result.hint("result"), met_infinity);
            };
            match problem.summed.and_then(|summed| maxima.of(summed)) {
                Some(maxima) => self.store_sums(&sums[number], &row_factors[number], maxima, store),
                None => {
                    shader.comment("Store the statistics. Only a team's first quad is in range.");
                    let quad = self.exchange.team.member();
                    self.rows
                        .iter()
                        .zip(&statistics)
                        .for_each(|(&row, &own)| store(row, quad, own));
                }
            }
        }
    }

    /// Has `store` take each of this thread's quads of a result, with its row and its number.
    fn store_sums(
        &self,
        sums: &Sums<'s>,
        row_factors: &[Val<'s>],
        maxima: ColumnMaxima<'s>,
        store: impl Fn(Index<'s>, Index<'s>, Val<'s>),
    ) {
        let shader = self.values.shader;
        shader.comment("Move the sums from fragments to threads, undo the scales, and store them.");
        // This is a loop so that the epilogue's code is there once for each row.
        shader.repeat("column", sums.fragments[0].len(), |column| {
            let team = &self.exchange.team;
            let quad = (column * team.size() + team.member()).hint("feature_quad");
            let powers = maxima.powers(quad);
            let raw = sums.fragments.iter().flat_map(|row| self.exchange.scatter_one(row, column));
            let raw = Vec::from_iter(raw);
            for ((&row, raw), &factor) in self.rows.iter().zip(raw).zip(row_factors) {
                store(row, quad, raw * shader.float(UNSCALE_SUMS) * (powers * factor));
            }
        });
    }
}
