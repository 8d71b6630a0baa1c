//! Scatters, sorts and selections on the GPU, and the forms that planning gives them.

use super::{assert_passes, function, gpu, gpus, links, named, normal, run, values};
use gradloom::Combine::{Add, Replace};
use gradloom::DType::{F32, I32, I64};
use gradloom::nn::{Embedding, Weights};
use gradloom::optim::{Optimiser, OptimiserBuilder};
use gradloom::{
    Combine, Device, Graph, Interpolation, Numerics, Parameter, Plan, Target, Tensor, Value, grad,
    trace,
};

fn plan(graph: &Graph) -> Plan {
    graph.plan(Target::Subgroups, Numerics::default()).unwrap()
}

fn vector<T: gradloom::Element>(elements: &[T]) -> Tensor {
    Tensor::new(elements, [elements.len()]).unwrap()
}

/// Rows of `columns`, put into zeros.
fn put(length: usize, count: usize, columns: usize, combine: Combine) -> Graph {
    function([&[count, columns]], |[updates]| {
        let t = updates.tracer();
        t.full(F32, [length, columns], 0.0).put(0, t.input("at", I32, [count]), updates, combine)
    })
}

#[test]
fn every_update_lands_once_however_skewed_the_indices_are() {
    const LENGTH: usize = 5000;
    const COUNT: usize = 40_001;
    let skews: [fn(usize) -> i32; 3] = [
        |number| (number * 613 % (LENGTH + 7)) as i32,
        |number| (LENGTH / (1 + number * 613 % LENGTH)) as i32 - 1,
        |_| -2,
    ];
    for (device, (columns, combine)) in
        gpus().iter().flat_map(|device| [(1, Add), (4, Add), (1, Replace)].map(|own| (device, own)))
    {
        let graph = put(LENGTH, COUNT, columns, combine);
        let program = graph.compile(device, Numerics::default()).unwrap();
        // Sums of small whole numbers are exact in any order.
        let updates = Vec::from_iter((0..COUNT * columns).map(|at| (at % 23) as f32 - 9.0));
        for skew in skews {
            let indices = Vec::from_iter((0..COUNT).map(skew));
            let mut expected = vec![0.0; LENGTH * columns];
            for (&index, row) in indices.iter().zip(updates.chunks(columns)) {
                let index = if index < 0 { index + LENGTH as i32 } else { index } as usize;
                for (old, &update) in expected.iter_mut().skip(index * columns).zip(row) {
                    *old = if combine == Add { *old + update } else { update };
                }
            }
            let inputs = [Tensor::new(&updates, [COUNT, columns]).unwrap(), vector(&indices)];
            let outputs = program.run(named(&graph, &inputs)).unwrap();
            let got: Vec<f32> = outputs.get("y").unwrap().to_vec().unwrap();
            assert!(got == expected, "{combine:?} of {columns} columns on {device}");
        }
    }
}

#[test]
fn buckets_keep_small_terms_and_infinities_and_give_the_same_bits_on_every_run() {
    let graph = put(6, 20_000, 1, Add);
    let mut indices = vec![0; 20_000];
    let mut updates = vec![2f32.powi(-26); 20_000];
    let infinity = f32::INFINITY;
    let others =
        [(0, 1.0), (1, infinity), (1, -3.0), (2, -infinity), (3, infinity), (3, -infinity)];
    for (at, (index, update)) in others.into_iter().chain([(4, -1e-30), (4, 3e-30)]).enumerate() {
        indices[at] = index;
        updates[at] = update;
    }
    let device = gpu().open().unwrap();
    let inputs = [Tensor::new(&updates, [20_000, 1]).unwrap(), vector(&indices)];
    let sums = run(&graph, &device, &inputs);
    assert!((f64::from(sums[0]) - (1.0 + 19_992.0 * 2f64.powi(-26))).abs() < 2e-7, "{sums:?}");
    assert_eq!([sums[1], sums[2], sums[4], sums[5]], [infinity, -infinity, 3e-30 - 1e-30, 0.0]);
    assert!(sums[3].is_nan());

    let inputs = [Tensor::normal([20_000, 1], 1.0, 0).unwrap(), vector(&indices)];
    let first = run(&graph, &device, &inputs);
    assert!((0..5).all(|_| run(&graph, &device, &inputs) == first));
}

#[test]
fn a_few_updates_take_one_dispatch_and_millions_a_few() {
    let dispatches = |count, columns, combine| {
        let plan = put(100_000, count, columns, combine).plan(Target::WebGpu, Numerics::default());
        let plan = plan.unwrap();
        assert_eq!(links(&plan), ["gpu scatter"], "{plan}");
        plan.kernels()[0].dispatches()
    };
    // The first makes the zeros.
    assert_eq!(dispatches(128, 16, Add), 2);
    assert_eq!(dispatches(2_000_000, 16, Replace), 4);
    assert_eq!(dispatches(500_000, 1, Add), 4);
    assert_eq!(dispatches(2_000_000, 16, Add), 15);
}

/// Messages along 300 edges between 50 nodes, with the targets repeated along each row.
fn messages() -> Graph {
    function([&[50, 8]], |[x]| {
        let t = x.tracer();
        let [sources, targets] = ["sources", "targets"].map(|name| t.input(name, I64, [300]));
        let targets = targets.unsqueeze(1).broadcast([300, 8]).cast(I32);
        t.assert(targets.less(50), targets, "a target is no node");
        t.full(F32, [50, 8], 0.0).scatter(0, targets, x.take(0, sources), Add)
    })
}

#[test]
fn broadcast_indices_scatter_rows_that_are_gathered_on_the_way() {
    let graph = messages();
    let plan = plan(&graph);
    assert!(
        !["i64[300, 8]", "i32[300, 8]", "bool[300, 8]"].iter().any(|ty| plan.to_ir().contains(ty))
    );
    assert_eq!(plan.kernels().last().unwrap().name(), "cast+gather+scatter f32[50, 8]");

    let nodes = |seed| Tensor::integers([300], 0..50, seed).unwrap().cast(I64).unwrap();
    let mut inputs = [Tensor::normal([50, 8], 1.0, 0).unwrap(), nodes(1), nodes(2)];
    let program = graph.compile(&gpu().open().unwrap(), Numerics::default()).unwrap();
    let check = program.check(named(&graph, &inputs)).unwrap();
    assert!(check.outputs()[0].absolute < 1e-5, "{check}");
    assert_passes(check);

    inputs[2] = vector(&Vec::from_iter((0..300).map(|edge| if edge == 7 { 50i64 } else { 0 })));
    let error =
        program.run(named(&graph, &inputs)).and_then(|outputs| outputs.download().map(drop));
    let error = error.unwrap_err().to_string();
    assert!(error.starts_with("a target is no node: found 50 at index [7, 0]"), "{error}");
}

/// A step on half the sum of the squares of the rows that each of `lookups` reads.
fn embedding_step(optimiser: OptimiserBuilder, lookups: &[&str]) -> (Graph, Embedding) {
    let weights = Weights::seeded(0);
    let table = Embedding::new(&weights, 10_000, 4).unwrap();
    let optimiser = optimiser.build(&weights).unwrap();
    let graph = trace(|t| {
        let loss = |name: &&str| {
            let rows = table.forward(t.input(name, I32, [200]));
            (rows * rows).sum(..) * 0.5
        };
        optimiser.minimise(lookups.iter().map(loss).reduce(|sum, term| sum + term).unwrap());
    });
    (graph.unwrap(), table)
}

#[test]
fn sgd_changes_an_embedding_in_place_and_only_in_the_rows_that_were_read() {
    for lookups in [&["a"][..], &["a", "b"]] {
        let (graph, table) = embedding_step(Optimiser::sgd(0.001), lookups);
        let plan = plan(&graph);
        let whole = plan.kernels().iter().filter(|kernel| kernel.name().ends_with("[10000, 4]"));
        assert_eq!(Vec::from_iter(whole.map(|kernel| kernel.link())), ["gpu scatter"], "{plan}");
        assert!(!plan.to_wgsl().contains("// copy"), "{plan}");
        assert!(plan.peak_bytes() < 10_000 * 4 * 4 * 3 / 2, "{plan}");

        // Each lookup reads row 3 a hundred times, and each of the rows from 100 to 199 once.
        let mut ids = Vec::from_iter((0..200).map(|at| if at < 100 { 3 } else { at }));
        let device = gpu().open().unwrap();
        let program = graph.compile(&device, Numerics::default()).unwrap();
        let step = |ids: &[i32]| {
            let ids = vector(ids);
            program.run(lookups.iter().map(|&name| (name, &ids)))?;
            device.wait()
        };
        let old = values(table.weight());
        step(&ids).unwrap();
        let new = values(table.weight());
        for (at, (&new, &old)) in new.iter().zip(&old).enumerate() {
            let reads = lookups.len() * ids.iter().filter(|&&id| id as usize == at / 4).count();
            let allowed = if reads == 0 { 0.0 } else { 1e-6 };
            assert!((new - old * (1.0 - 0.001 * reads as f32)).abs() <= allowed, "element {at}");
        }

        ids[150] = 10_000;
        let error = step(&ids).unwrap_err().to_string();
        assert!(error.contains("outside the embedding's 10000 rows: found 10000"), "{error}");
        assert!(values(table.weight()) == new);
    }
}

#[test]
fn steps_too_small_to_change_a_row_alone_change_it_together() {
    for (lookups, width) in [(100, 4), (100, 20_000), (600, 4)] {
        let table = Parameter::new("table", Tensor::full(F32, [700, width], 1.0).unwrap());
        let graph = trace(|t| {
            let old = t.parameter(&table);
            let loss = t.input("ids", I32, [lookups]).embedding(old).sum(..);
            t.update(&table, old - grad(loss, old) * 2f32.powi(-26));
        });
        let device = gpu().open().unwrap();
        let program = graph.unwrap().compile(&device, Numerics::default()).unwrap();
        // Row 3 is read 64 times, among other rows that are read once.
        let is_three = |at: usize| at < 96 && !at.is_multiple_of(3);
        let ids =
            Vec::from_iter((0..lookups).map(|at| if is_three(at) { 3 } else { at as i32 + 9 }));
        program.run([("ids", &vector(&ids))]).unwrap();
        let new = values(&table);
        assert_eq!(new[3 * width..][..width], vec![1.0 - 2f32.powi(-20); width]);
        assert_eq!(new.iter().filter(|&&x| x != 1.0).count(), width);
    }
}

#[test]
fn a_step_that_changes_every_row_or_is_exact_stays_dense() {
    let is_sparse = |optimiser, numerics| {
        let plan = embedding_step(optimiser, &["a"]).0.plan(Target::Subgroups, numerics).unwrap();
        !plan.to_ir().lines().any(|line| line.contains("= sub") && line.ends_with("[10000, 4]"))
    };
    assert!(is_sparse(Optimiser::sgd(0.1), Numerics::default()));
    assert!(!is_sparse(Optimiser::sgd(0.1), Numerics::Exact));
    assert!(!is_sparse(Optimiser::sgd(0.1).momentum(0.9), Numerics::default()));
    assert!(!is_sparse(Optimiser::sgd(0.1).weight_decay(0.1), Numerics::default()));
    assert!(!is_sparse(Optimiser::sgd(0.1).clip_norm(1.0), Numerics::default()));
}

#[test]
fn the_gradients_of_resizes_pads_and_slices_are_no_scatters() {
    fn at<'t>(x: Value<'t>, positions: impl Iterator<Item = i32>) -> Value<'t> {
        x.take(-1, x.tracer().constant(&vector(&Vec::from_iter(positions))))
    }
    let functions: [for<'t> fn(Value<'t>) -> Value<'t>; 8] = [
        |x| x.resize([12, 14], Interpolation::Nearest),
        |x| x.resize([60, 3], Interpolation::Nearest),
        |x| x.resize([12, 14], Interpolation::Linear),
        |x| x.resize([4, 50], Interpolation::Cubic),
        // These are the positions of pads that repeat the edge, reflect and wrap.
        |x| at(x, (-30..9).map(|at: i32| at.clamp(0, 6))),
        |x| at(x, (-3..7).map(i32::abs)),
        |x| at(x, -2..7),
        |x| x.slice(2, 1..).step_by(2, 2),
    ];
    let device = gpu().open().unwrap();
    for forward in functions {
        let graph = function([&[2, 6, 7]], |[x]| grad(forward(x).sin().sum(..), [x])[0]);
        assert!(!links(&plan(&graph)).contains(&"gpu scatter"), "{graph}");
        let inputs = normal(&graph);
        let exact = graph.compile(&Device::reference(), Numerics::Exact).unwrap();
        let outputs = exact.run(named(&graph, &inputs)).unwrap();
        let expected: Vec<f32> = outputs.get("y").unwrap().to_vec().unwrap();
        let got = run(&graph, &device, &inputs);
        assert!(got.iter().zip(&expected).all(|(got, own)| (got - own).abs() < 5e-5), "{graph}");
    }
}

#[test]
fn a_sort_that_only_slices_read_keeps_no_more_positions_than_they_reach() {
    let graph = function([&[256, 200_000]], |[x]| {
        let positions = x.top_k(1, 10).1;
        x.tracer().output("best", positions.at(1, 0));
        x.gather(1, positions.slice(1, 2..))
    });
    let plan = plan(&graph);
    assert_eq!(plan.kernels()[0].name(), "argsort i32[256, 10]");
    assert!(plan.peak_bytes() < 256 * 200_000 * 4 * 9 / 8, "{plan}");
}

#[test]
fn sorts_and_selections_are_stable_with_nan_greatest_and_both_zeros_equal() {
    let levels = [f32::NAN, f32::INFINITY, 1.5, 0.0, -2.0, f32::NEG_INFINITY];
    for (device, (length, k)) in gpus().iter().flat_map(|device| {
        [(90, 90), (5000, 5000), (5000, 2000), (30_000, 40)].map(|sizes| (device, sizes))
    }) {
        // NaNs are so rare that the first k reach past them.
        let level = |at: usize| if at % 1000 == 77 { 0 } else { 1 + at * at % 11 % 5 };
        let sign = |at: usize| if level(at) == 3 && at.is_multiple_of(2) { -1.0 } else { 1.0 };
        let keys = Vec::from_iter((0..length).map(|at| levels[level(at)] * sign(at)));
        let mut expected = Vec::from_iter((0..length).map(|at| at as f32));
        expected.sort_by_key(|&at| level(at as usize));
        let graph = function([&[length]], |[x]| x.top_k(0, k).1.cast(F32));
        assert!(
            run(&graph, device, &[vector(&keys)]) == expected[..k],
            "{k} of {length} on {device}"
        );
    }
}
