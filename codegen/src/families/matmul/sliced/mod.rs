//! A small matrix product in one dispatch, with its depth shared out within each workgroup.
//!
//! ```text
//! prefetch the epilogue's operands, and step 0 of A and B, into registers
//! for each step along K:
//!     prefetch the next step
//!     for each k of this thread's slice: sums += column k of A (outer product) row k of B
//! store the sums in workgroup memory; barrier
//! add the slices' sums of each quad, and run the epilogue
//! ```
//!
//! A small product fills the device only if its tiles are so small that a few threads cover one.
//! A workgroup therefore has several *slices* of threads, each of which covers the whole tile at
//! its own share of each step. That does what split-K does, without scratch memory or a second
//! kernel. CUTLASS calls it sliced-K.
//!
//! A step passes through a [`Panel`] for each operand, as in [`tiles`](super::tiles). In the
//! smallest tiles, each thread loads its own operands instead, and the main loop has no barrier.

mod tiling;

use super::product::{Element, Factor, Operand, Product};
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::families::panel::{Panel, multiply_slice};
use crate::families::places::quad;
use crate::families::team::tree;
use crate::shader::{Index, Length, Memory, Place, QUAD_BYTES, VEC4, Val, Var, quad_of, splat};
use crate::work::{Launch, Work};
use tiling::SlicedTiling;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let product = &Product::of(work)?;
    let nominal = &product.nominal();
    nominal.require_tiles()?;
    let tiling = work.choose(tiling::candidates(work, nominal)?)?;
    let launch = Launch {
        name: "matmul_sliced",
        summary: format!("{product} in {tiling}"),
        groups: tiling.workgroups(product),
        threads: tiling.threads.count,
    };
    work.kernel(launch, |values, group, thread| {
        let tile = Tile::new(values, product, tiling, group, thread);
        tile.prefetch_epilogue(work);
        let sums = values.shader.zero_quads("sum", tiling.threads.rows);
        let seat = match tiling.has_panels {
            true => tile.sum_from_panels(&sums),
            false => tile.sum_from_memory(&sums),
        };
        tile.finish(&seat, &sums);
    })
}

/// A workgroup's tile of C, as one of its threads sees it.
struct Tile<'a, 's> {
    values: &'a Evaluator<'s>,
    product: &'a Product,
    tiling: SlicedTiling,
    batch: Index<'s>,
    first_row: Index<'s>,
    first_column: Index<'s>,
    thread: Index<'s>,
    /// The panels, and afterwards each slice's sums.
    shared: Memory<'s>,
}

/// Which sums a thread has.
struct Seat<'s> {
    slice: Index<'s>,
    /// The row of the tile for each sum.
    rows: Vec<Index<'s>>,
    /// The quad of columns.
    quad: Index<'s>,
}

impl<'a, 's> Tile<'a, 's> {
    fn new(
        values: &'a Evaluator<'s>,
        product: &'a Product,
        tiling: SlicedTiling,
        group: Index<'s>,
        thread: Index<'s>,
    ) -> Tile<'a, 's> {
        let down = product.lengths.rows.div_ceil(tiling.tile.rows);
        let across = product.lengths.columns.div_ceil(tiling.tile.columns);
        let tile_column = (group / down % across).hint("tile_column");
        Tile {
            values,
            product,
            tiling,
            batch: (group / down / across).hint("batch"),
            first_row: (group % down).hint("tile_row") * tiling.tile.rows,
            first_column: tile_column * tiling.tile.columns,
            thread,
            shared: values.shader.shared("shared", VEC4, tiling.shared_bytes() / QUAD_BYTES),
        }
    }

    fn steps(&self) -> Length {
        self.product.lengths.depth.div_ceil(self.tiling.step_depth).unless_single()
    }

    fn quads(&self) -> usize {
        self.tiling.tile.area() / 4
    }

    /// The element of an operand at a line of the tile and a depth.
    ///
    /// A line past the operand's last reads another, and the epilogue drops its sums.
    fn element(&self, operand: &Operand, line: Index<'s>, k: Index<'s>) -> Val<'s> {
        let first_line = match operand.factor {
            Factor::A => self.first_row,
            Factor::B => self.first_column,
        };
        let line = (first_line + line).clamped(operand.line_count).at;
        operand.value(self.values, Element { batch: self.batch, line, k })
    }

    /// Where a quad of the tile lies in the result.
    fn places(&self, number: Index<'s>) -> Vec<Place<'s>> {
        let Tile { product, batch, .. } = *self;
        let across = self.tiling.tile.columns / 4;
        let row = (self.first_row + number / across).clamped(product.lengths.rows);
        let place = |column: Place<'s>| Place {
            at: product.result_offset(batch, row.at, column.at),
            inside: row.inside & column.inside,
        };
        quad(self.first_column / 4 + number % across, product.lengths.columns)
            .into_iter()
            .map(place)
            .collect()
    }

    /// If a thread finishes at most one quad, its epilogue's loads go with the first step's.
    fn prefetch_epilogue(&self, work: &Work<'_>) {
        if self.quads() > self.tiling.threads.count {
            return;
        }
        let values = self.values.for_prefetch();
        let places = self.places(self.thread % self.quads());
        for output in &work.graph.outputs {
            values
                .shader
                .keep_loads(places.iter().map(|place| values.value(output.value, place.at)));
        }
    }

    /// The main loop with panels. Neighbouring threads are in one slice, and read the same k.
    fn sum_from_panels(&self, sums: &[Var<'s>]) -> Seat<'s> {
        let Tile { product, tiling, thread, .. } = *self;
        let shader = self.values.shader;
        let threads = tiling.slice_threads();
        let slice = (thread / threads.area()).hint("slice");
        let thread_row = (thread / threads.columns % threads.rows).hint("thread_row");
        let quad = (thread % threads.columns).hint("thread_column");

        let rows = Panel::within(self.shared, "rows", tiling.tile.rows, tiling.step_depth, thread);
        let panels = [rows, rows.next("columns", tiling.tile.columns)];
        let loaders = || product.operands.iter().zip(panels);
        let fetch = |(operand, panel): (&Operand, Panel<'s>), step: Index<'s>| {
            let first_k = step * tiling.step_depth;
            panel.fetch(operand.is_k_major, |line, k| self.element(operand, line, k + first_k))
        };
        shader.comment("Prefetch the first step of both operands.");
        let prefetched = Vec::from_iter(loaders().map(|loader| {
            let quads = fetch(loader, shader.index(0));
            Vec::from_iter(quads.into_iter().map(|quad| shader.var("next", quad)))
        }));

        let own_rows = panels[0].quads(thread_row, threads.rows);
        let own_columns = panels[1].quads(quad, threads.columns);
        let steps = self.steps();
        shader.repeat("step", steps, |step| {
            shader.comment("Store this step in workgroup memory.");
            for ((operand, panel), quads) in loaders().zip(&prefetched) {
                panel.put(operand.is_k_major, quads.iter().map(Var::get));
            }
            shader.barrier();
            if steps.nominal() > 1 {
                shader.comment("The next step's loads run while this one's products are summed.");
                for (loader, variables) in loaders().zip(&prefetched) {
                    let quads = fetch(loader, (step + 1).clamped(steps).at);
                    variables.iter().zip(quads).for_each(|(variable, quad)| variable.set(quad));
                }
            }
            shader.comment("Add the outer products at this slice's share of the depth.");
            multiply_slice(sums, &own_rows, &own_columns, slice, tiling.slices());
            shader.barrier();
        });
        let rows = own_rows.lines();
        Seat { slice, rows: rows.collect(), quad }
    }

    /// The main loop without panels. A slice takes four terms of each step, and neighbouring slices
    /// neighbouring terms, so that loads coalesce along the depth as well as across the columns.
    fn sum_from_memory(&self, sums: &[Var<'s>]) -> Seat<'s> {
        let Tile { product, tiling, thread, .. } = *self;
        let shader = self.values.shader;
        let across = tiling.slice_threads().columns;
        let quad = (thread % across).hint("thread_column");
        let slice = (thread / across % tiling.slices()).hint("slice");
        let first_row = thread / (across * tiling.slices()) * sums.len();
        let rows = Vec::from_iter((0..sums.len()).map(|row| first_row + row));

        // A quad of terms for each row, and then a quad of columns for each term.
        let fetch = |step: Index<'s>| {
            let [a, b] = &product.operands;
            let k = step * tiling.step_depth + slice * 4;
            let of_a = rows.iter().map(|&row| quad_of(|term| self.element(a, row, k + term)));
            let of_b =
                (0..4).map(|term| quad_of(|lane| self.element(b, quad * 4 + lane, k + term)));
            Vec::from_iter(of_a.chain(of_b))
        };
        let add = |fetched: &[Val<'s>]| {
            let (of_a, of_b) = fetched.split_at(sums.len());
            for (term, &columns) in of_b.iter().enumerate() {
                for (row, sum) in of_a.iter().zip(sums) {
                    sum.update(|sum| splat(row.lane(term)).fma(columns, sum));
                }
            }
        };

        shader.comment("Prefetch the first step of both operands.");
        let first = fetch(shader.index(0));
        let prefetched = Vec::from_iter(first.into_iter().map(|quad| shader.var("next", quad)));
        let take =
            || Vec::from_iter(prefetched.iter().map(|next| shader.define("now", next.get())));
        shader.repeat_until("step", shader.index(1).short_of(self.steps()), |step| {
            shader.comment("The next step's loads run while this one's products are summed.");
            let now = take();
            prefetched.iter().zip(fetch(step + 1)).for_each(|(next, quad)| next.set(quad));
            add(&now);
        });
        shader.comment("Sum the last step.");
        add(&take());
        Seat { slice, rows, quad }
    }

    /// Adds the slices' sums, in a fixed order, and runs the epilogue.
    fn finish(&self, seat: &Seat<'s>, sums: &[Var<'s>]) {
        let Tile { tiling, thread, shared, .. } = *self;
        let shader = self.values.shader;
        let quads = self.quads();
        shader.comment("Pass the sums through workgroup memory.");
        for (&row, sum) in seat.rows.iter().zip(sums) {
            shared
                .store(seat.slice * quads + row * (tiling.tile.columns / 4) + seat.quad, sum.get());
        }
        shader.barrier();

        shader.comment("Add the slices, and run the epilogue.");
        shader.repeat("round", quads.div_ceil(tiling.threads.count), |round| {
            let number = round * tiling.threads.count + thread % quads;
            shader.when(thread.clamped(quads).inside, || {
                let part = |slice: usize| shared.read("part", number + slice * quads);
                let parts = Vec::from_iter((0..tiling.slices()).map(part));
                let total = shader.define("total", tree(&parts, &|a, b| a + b));
                self.values.finish(self.product.anchor, &self.places(number), &total.lanes());
            });
        });
    }
}
