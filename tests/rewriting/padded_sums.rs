//! The gradients of many slices of one tensor.

use super::random::dice::Dice;
use super::{array, graph, run, work};
use gradloom::DType::{F16, F32};
use gradloom::{DType, Numerics, Tensor, Value, grad};
use gradloom_ir::{Array, Graph, Op};
use gradloom_passes::rewrite::rewrite;

/// Some slices of a square matrix, as many as its side or a few times that.
type Slices = for<'t> fn(Value<'t>, usize) -> Vec<Value<'t>>;

const PATTERNS: [(&str, Slices); 8] = [
    ("two passes", |x, n| (0..n).chain((0..n).rev()).map(|i| x.at(0, i as isize)).collect()),
    ("windows", |x, n| (0..n - 4).map(|i| x.slice(0, i..i + 5)).collect()),
    ("strided", |x, n| (0..n / 2).map(|i| x.slice(1, i..).step_by(1, n / 2 - 1)).collect()),
    ("dilated windows", |x, n| {
        (0..n / 2).map(|i| x.slice(0, i..=i + n / 2).step_by(0, n / 4)).collect()
    }),
    ("rows, then columns", |x, n| {
        (0..2 * n).map(|i| x.at((i / n) as isize, (i % n) as isize)).collect()
    }),
    ("patches", |x, n| {
        let patch =
            |i: usize| x.slice(0, i / 2..i / 2 + 3).slice(1, i * 7 % (n - 2)..).slice(1, ..3);
        (0..n).map(patch).collect()
    }),
    ("elements", |x, n| {
        (0..2 * n).map(|i| x.at(1, (i % 3) as isize).at(0, (i / 2) as isize)).collect()
    }),
    ("one row, and the whole", |x, n| (0..n).map(|_| x.at(0, 5)).chain([x]).collect()),
];

/// Each slice has an input for its cotangent.
fn gradient(
    dtype: DType,
    side: usize,
    slices: impl for<'t> FnOnce(Value<'t>) -> Vec<Value<'t>>,
) -> Graph {
    graph(|l| {
        let x = l.of(dtype, [side, side]);
        let terms = slices(x).into_iter().map(|slice| (slice * l.of(dtype, slice.shape())).sum(..));
        grad(terms.reduce(|sum, term| sum + term).unwrap(), x)
    })
}

/// Asserts that no bit changes for normal inputs, nor for -0 everywhere, nor for a mix with NaNs.
fn assert_same_bits(name: &str, graph: &Graph) {
    let rewritten = rewrite(graph, Numerics::Exact).graph;
    let changes: [fn(f32) -> f32; 3] =
        [|x| x, |_| -0.0, |x| if x > 2.5 { f32::from_bits(0xffc0_1000) } else { x.min(-0.0) }];
    for change in changes {
        let input = |((_, _, ty), seed): ((_, _, &gradloom_ir::Type), u64)| {
            let normal = Tensor::normal(&ty.shape, 1.0, seed).unwrap().to_vec().unwrap();
            let values = Vec::from_iter(normal.into_iter().map(change));
            array(&Tensor::new(&values, &ty.shape).unwrap()).cast(ty.dtype)
        };
        let inputs: Vec<Array> = graph.inputs().zip(0..).map(input).collect();
        let [got, wanted] = [&rewritten, graph].map(|graph| run(graph, &inputs));
        assert!(got[0].view::<u8>() == wanted[0].view::<u8>(), "{name}");
    }
}

#[test]
fn every_element_keeps_its_bits() {
    for (name, slices) in PATTERNS {
        assert_same_bits(name, &gradient(F32, 41, |x| slices(x, 41)));
        assert_same_bits(name, &gradient(F16, 24, |x| slices(x, 24)));
    }
    // Only the elements that all terms share can stay -0.
    let around =
        gradient(F32, 64, |x| (0..20).map(|i| x.slice(0, 30 - i % 3..32 + i % 2)).collect());
    assert_same_bits("a common row", &around);
}

#[test]
fn random_slices_keep_their_bits() {
    const SIDE: usize = 30;
    for seed in 0..60 {
        let dice = Dice::new(seed);
        let graph = gradient(F32, SIDE, |x| {
            let longest = [0, 1].map(|_| [2, 6, SIDE, SIDE][dice.below(4)]);
            let strides = [0, 1].map(|_| 1 + dice.below(12));
            let count = 9 + dice.below(40);
            let slice = |axis: usize| {
                let start = dice.below(SIDE);
                let end = SIDE.min(start + 1 + dice.below(2 * longest[axis]));
                let stride = if dice.below(12) == 0 { 1 } else { strides[axis] };
                (start..end, stride)
            };
            let pick = |_| {
                (0..2).fold(x, |x, axis| {
                    let (range, stride) = slice(axis);
                    x.slice(axis as isize, range).step_by(axis as isize, stride)
                })
            };
            (0..count).map(pick).collect()
        });
        assert_same_bits(&format!("seed {seed}"), &graph);
    }
}

#[test]
fn work_and_nodes_stay_in_proportion_to_the_slices() {
    const SIDE: usize = 512;
    for (name, slices) in PATTERNS {
        let graph = gradient(F32, SIDE, |x| slices(x, SIDE));
        let rewritten = rewrite(&graph, Numerics::Exact).graph;
        let operands: usize = graph.inputs().map(|(.., ty)| ty.elements()).sum();
        let computed =
            rewritten.nodes.iter().filter(|node| matches!(node.op, Op::Map(_) | Op::Concat(_)));
        let elements: usize = computed.map(|node| node.ty.elements()).sum();
        assert!(elements <= 10 * operands, "{name}: {elements} elements for {operands}");
        let nodes = rewritten.nodes.len();
        assert!(nodes <= 3 * graph.nodes.len(), "{name}: {nodes} nodes for {}", graph.nodes.len());
    }
}

#[test]
fn a_stencil_stays_one_sum() {
    let shifted = |i: usize| i..i + 60;
    let graph = gradient(F32, 64, |x| {
        (0..25).map(|i| x.slice(0, shifted(i / 5)).slice(1, shifted(i % 5))).collect()
    });
    let ops = work(&rewrite(&graph, Numerics::Exact).graph);
    assert_eq!(ops.iter().filter(|&&op| op == "add").count(), 24);
    assert!(!ops.contains(&"concat"));
}
