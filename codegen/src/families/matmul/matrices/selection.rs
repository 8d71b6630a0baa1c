//! Choosing tilings for a product: those that fit the device, ranked by a cost model.
//!
//! The cheapest is the default, and the tuner times the next few against it.

use super::shapes::{EMULATED_SHAPES, RatedShape, SHAPES, Times};
use super::tiling::{Encoding, FragmentTiling, Prepass};
use crate::families::halves::{F16_QUAD_BYTES, LONGEST_CHAIN, SPLIT_PRODUCTS};
use crate::families::matmul::grid::{CACHED_ELEMENTS, EPILOGUE_QUADS, k_slice_options};
use crate::families::matmul::product::Product;
use crate::work::{MatrixUnits, THREADS, Work};
use gradloom_ir::DType;

/// How many tilings the tuner gets to try, beside the best one with another prepass.
const CANDIDATES: usize = 6;

/// The most runs in a slice. The ordinary addition of each loses up to 2e-8 of the total.
const MOST_RUNS: usize = 256;
/// The most terms in a slice, all of which have one scale for each line.
const DEEPEST_SLICE: usize = 1 << 14;
/// The most bytes of converted operands. More would set a program's peak memory.
const LARGEST_CONVERTED: usize = 512 << 20;
/// The multiply-adds of a heavy product, about 30 µs on an H200. A model of many lighter ones, such
/// as MobileNet, would wait much longer for its first result and gain little.
const HEAVY_PRODUCT: usize = 1 << 30;

struct Candidate {
    tiling: FragmentTiling,
    nanoseconds: usize,
}

/// The tilings that fit, the likely fastest first.
pub fn candidates(
    work: &Work<'_>,
    product: &Product,
    encoding: Encoding,
    units: MatrixUnits,
) -> Vec<FragmentTiling> {
    let target = work.job.target;
    let prepasses = prepasses(encoding, work.job.has_outliers);
    let pairs: Vec<(&RatedShape, &Prepass)> = if target.is_software {
        // Each prepass comes up once among the few shapes, so that tests reach all.
        EMULATED_SHAPES.iter().zip(prepasses.iter().cycle()).collect()
    } else {
        SHAPES.iter().flat_map(|row| prepasses.iter().map(move |pass| (row, pass))).collect()
    };
    let mut ranked: Vec<Candidate> = pairs
        .into_iter()
        .filter_map(|(row, &prepass)| {
            with_best_slices(work, product, row, encoding, prepass, units)
        })
        .filter(|candidate| fits(candidate.tiling, product, target.workgroup_bytes))
        .collect();
    ranked.sort_by_key(|candidate| candidate.nanoseconds);

    let tilings = || ranked.iter().map(|candidate| candidate.tiling);
    let other_prepass = tilings().find(|tiling| tiling.prepass != ranked[0].tiling.prepass);
    tilings().take(CANDIDATES).chain(other_prepass).collect()
}

/// The prepasses that are worth weighing.
///
/// An outlier is an element far greater than the first of its line. The partitioner expects them in
/// what comes from a softmax. One makes a guessed scale wrong, and the main loop then runs twice.
/// Measuring first costs less than that, unless the product is so thin that memory bounds it.
fn prepasses(encoding: Encoding, has_outliers: bool) -> &'static [Prepass] {
    match (encoding, has_outliers) {
        (Encoding::Native, _) => &[Prepass::None],
        (Encoding::Rounded, false) => &[Prepass::None, Prepass::Convert],
        (Encoding::Rounded, true) => &[Prepass::Measure, Prepass::Convert, Prepass::None],
        (Encoding::Split, false) => &[Prepass::None],
        (Encoding::Split, true) => &[Prepass::Measure, Prepass::None],
    }
}

/// A row of the table, with the number of K slices that makes it cheapest.
fn with_best_slices(
    work: &Work<'_>,
    product: &Product,
    row: &RatedShape,
    encoding: Encoding,
    prepass: Prepass,
    units: MatrixUnits,
) -> Option<Candidate> {
    // Only split operands need runs. Others, or their result, are rounded far more coarsely than
    // any sum drifts.
    let is_split = encoding == Encoding::Split;
    let run_depth = row.run_steps * row.shape.step_fragments * units.side;
    let deepest = if is_split { DEEPEST_SLICE.min(MOST_RUNS * run_depth) } else { DEEPEST_SLICE };
    let is_heavy = product.elements().saturating_mul(product.depth) >= HEAVY_PRODUCT;
    let candidate = |k_slices: usize| {
        let chain = SPLIT_PRODUCTS * product.depth.div_ceil(k_slices * units.side);
        let run_steps = (is_split && chain > LONGEST_CHAIN).then_some(row.run_steps);
        let shape = row.shape;
        let tiling =
            FragmentTiling { units, shape, encoding, prepass, k_slices, run_steps, is_heavy };
        Candidate { tiling, nanoseconds: nanoseconds(work, tiling, product, row.times) }
    };
    let tiles = product.batch * product.tiles(candidate(1).tiling.tile()).area();
    let options = k_slice_options(work, product, tiles, deepest).map(candidate);
    options.min_by_key(|candidate| candidate.nanoseconds)
}

/// Whether the kernel can be generated with this tiling, and the device can run it.
fn fits(tiling: FragmentTiling, product: &Product, workgroup_bytes: usize) -> bool {
    let MatrixUnits { side, subgroup } = tiling.units;
    let threads = tiling.threads();
    let layouts = product.operands.each_ref().map(|operand| tiling.shared_layout(operand));

    // Every thread loads as many quads as any other, and all of them from one column.
    let loads_evenly = layouts.iter().all(|layout| {
        (layout.rows * layout.quads).is_multiple_of(threads) && threads.is_multiple_of(layout.quads)
    });
    // A subgroup's threads share a fragment of sums evenly, and pass it to the epilogue in one
    // call.
    let fragment_quads = side * side / 4;
    let stores_evenly = fragment_quads.is_multiple_of(subgroup)
        && fragment_quads / subgroup <= EPILOGUE_QUADS.len();

    let operand_bytes: usize =
        layouts.iter().map(|layout| layout.rows * layout.stride * F16_QUAD_BYTES).sum();
    // Each line has a scale and a maximum, and a verdict follows them, padded to a quad.
    let scale_words = if tiling.is_scaled() { 2 * tiling.tile().lines() + 4 } else { 0 };
    let result_words = tiling.shape.subgroups.area() * side * side;
    let bytes = operand_bytes + (scale_words + result_words) * DType::F32.size();

    threads <= THREADS
        && loads_evenly
        && stores_evenly
        && bytes <= workgroup_bytes
        && converted_bytes(tiling, product) <= LARGEST_CONVERTED
}

fn converted_bytes(tiling: FragmentTiling, product: &Product) -> usize {
    match tiling.prepass {
        Prepass::Convert => DType::F16.size() * product.operand_elements(),
        Prepass::None | Prepass::Measure => 0,
    }
}

/// Whether a few rows meet a matrix that no cache holds, as in decoding a batch. Each step then
/// waits for memory that no other workgroup has asked for, and the wait adds to its work.
fn streams_weights(product: &Product) -> bool {
    /// One tile holds so many.
    const FEW_ROWS: usize = 64;
    product.rows <= FEW_ROWS && product.columns * product.depth > CACHED_ELEMENTS
}

/// A guess at the time, from the shape's times on one large product. It takes each core for an
/// H100's, and the rates of memory below are an H100's too.
fn nanoseconds(work: &Work<'_>, tiling: FragmentTiling, product: &Product, times: Times) -> usize {
    /// A core's multiply-adds in a nanosecond if the table's time were one: 4096^3 of them in
    /// 10,000 ns, on the 128 cores that such a product keeps busy.
    const RATE_AT_UNIT_TIME: usize = 53_687;
    /// Rounding on the way takes this percentage of the time of splitting.
    const ROUNDED_PERCENT: usize = 70;
    /// Starting and finishing a tile takes about as long as so many terms.
    const TILE_OVERHEAD_TERMS: usize = 64;
    /// However few the workgroups, a kernel takes so long, and each of its steps waits for memory.
    const KERNEL_LATENCY: usize = 2000;
    const STEP_LATENCY: usize = 700;
    /// Split-K's second kernel: its dispatch, and the partial sums that it adds in a nanosecond.
    const REDUCTION_LATENCY: usize = 3000;
    const PARTIALS_RATE: usize = 300;
    /// The two kernels of a prepass: their dispatches, and the bytes that they move in a
    /// nanosecond.
    const PREPASS_LATENCY: usize = 7000;
    const BANDWIDTH: usize = 2400;

    let profile = &work.job.target.profile;
    let streaming = |on_large: usize| profile.streaming_time(on_large) as usize;
    let time = match (tiling.encoding, tiling.prepass) {
        (Encoding::Native, _) => times.native,
        (Encoding::Rounded, Prepass::Convert) => times.converted,
        (Encoding::Rounded, _) => times.split * ROUNDED_PERCENT / 100,
        (Encoding::Split, _) => times.split,
    };
    let steps = product.depth.div_ceil(tiling.step_depth() * tiling.k_slices);
    // Outliers are taken to make half of the tiles guess wrongly, and so repeat their steps.
    let retries = work.job.has_outliers && tiling.is_scaled() && tiling.prepass == Prepass::None;
    let steps = if retries { steps + steps.div_ceil(2) } else { steps };
    let terms = steps * tiling.step_depth() + TILE_OVERHEAD_TERMS;
    let one_tile = time * tiling.tile().area() * terms / RATE_AT_UNIT_TIME;
    let workgroups = product.batch * product.tiles(tiling.tile()).area() * tiling.k_slices;
    let waves = workgroups.div_ceil(profile.cores);
    let multiplying = if streams_weights(product) {
        one_tile * waves + KERNEL_LATENCY + STEP_LATENCY * steps
    } else {
        (one_tile * waves).max(KERNEL_LATENCY + STEP_LATENCY * steps)
    };

    let reducing = match tiling.k_slices {
        1 => 0,
        slices => REDUCTION_LATENCY + streaming(product.elements() * slices / PARTIALS_RATE),
    };
    let moved = DType::F32.size() * product.operand_elements() + converted_bytes(tiling, product);
    let preparing = match tiling.prepass {
        Prepass::None => 0,
        Prepass::Measure | Prepass::Convert => PREPASS_LATENCY + streaming(moved / BANDWIDTH),
    };
    multiplying + reducing + preparing
}

#[test]
fn no_shape_has_a_run_longer_than_an_accumulator_can_take() {
    for row in SHAPES.iter().chain(EMULATED_SHAPES) {
        assert!(SPLIT_PRODUCTS * row.run_steps * row.shape.step_fragments <= LONGEST_CHAIN);
    }
}
