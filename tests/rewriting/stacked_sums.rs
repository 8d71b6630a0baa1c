//! Sums of many like products and reductions.

use super::{Leaves, graph, leaves, run, work};
use gradloom::{Numerics, Value, grad};
use gradloom_ir::Graph;
use gradloom_passes::expand::expand;
use gradloom_passes::rewrite::rewrite;

fn count(graph: &Graph, name: &str) -> usize {
    work(graph).into_iter().filter(|&op| op == name).count()
}

fn sum(terms: usize, term: impl for<'t> Fn(&Leaves<'t>, usize) -> Value<'t>) -> Graph {
    graph(|l| (0..terms).map(|at| term(l, at)).reduce(|sum, term| sum + term).unwrap())
}

/// The rewritten graph, once its result is found to be that of `graph` but for rounding.
fn stacked(graph: &Graph) -> Graph {
    let rewritten = rewrite(graph, Numerics::default()).graph;
    let leaves = leaves(graph);
    let [got, wanted] = [&rewritten, graph].map(|graph| run(graph, &leaves).remove(0));
    let greatest = wanted.view::<f32>().iter().fold(0.0, |greatest, x| x.abs().max(greatest));
    for (got, wanted) in got.view::<f32>().iter().zip(wanted.view::<f32>()) {
        assert!((got - wanted).abs() <= 1e-5 * greatest, "{got} is not {wanted}");
    }
    rewritten
}

#[test]
fn like_terms_become_one_and_the_others_stay() {
    let products = sum(12, |l, _| l.x([2, 3, 5]).matmul(l.x([2, 5, 4])).transpose(0, 2));
    assert_eq!(count(&stacked(&products), "dot"), 1);
    let outer = sum(8, |l, _| l.x([3, 1]).matmul(l.x([1, 4])));
    assert_eq!(count(&stacked(&outer), "dot"), 1);

    let mixed = stacked(&sum(40, |l, at| match at % 4 {
        0 => l.x([4, 5]).matmul(l.x([5, 4])),
        1 => l.x([4, 5]).matmul(l.x([5, 4])).transpose(0, 1),
        2 => l.x([4, 7, 4]).sum(1),
        _ => l.x([4, 7, 4]).max(1),
    }));
    assert_eq!(["dot", "reduce_sum", "reduce_max"].map(|op| count(&mixed, op)), [2, 1, 10]);
}

#[test]
fn a_long_sum_takes_several_stacks() {
    let long = stacked(&sum(64 + 64 + 3, |l, _| l.x([3, 5]).linear(l.x([4, 5]))));
    assert_eq!(count(&long, "dot"), 2 + 3);
}

#[test]
fn terms_stay_if_exact_few_large_or_needed_elsewhere() {
    let dots = |graph: &Graph, numerics| count(&rewrite(graph, numerics).graph, "dot");
    let small = |terms| sum(terms, |l, _| l.x([3, 5]).matmul(l.x([5, 4])));
    assert_eq!(dots(&small(12), Numerics::Exact), 12);
    assert_eq!(dots(&small(7), Numerics::default()), 7);
    let deep = sum(12, |l, _| l.x([3, 100_000]).matmul(l.x([100_000, 4])));
    assert_eq!(dots(&deep, Numerics::default()), 12);
    let reread = sum(12, |l, _| {
        let product = l.x([3, 5]).matmul(l.x([5, 4]));
        product + product.exp()
    });
    assert_eq!(dots(&reread, Numerics::default()), 12);
}

#[test]
fn a_loops_weight_gradient_is_one_product_which_shares_the_copies_of_its_cotangents() {
    const STEPS: usize = 16;
    let gradients = graph(|l| {
        let (w, x) = (l.x([4, 4]) * 0.3, l.x([STEPS, 4, 4]));
        let (last, ()) = l.t.scan(l.x([4, 4]), x, |h, x| ((h.linear(w) + x).tanh(), ()));
        let [by_w, by_x] = grad(last.sum(..), [w, x]);
        by_x + by_w
    });
    let rewritten = stacked(&gradients);
    // Each step has a product, and all but the first pass a cotangent back through another.
    assert_eq!(count(&rewritten, "dot"), STEPS + (STEPS - 1) + 1);
    // One tree of five concats for the states, and one for the cotangents.
    assert_eq!(count(&expand(&rewritten, |_, _| true).unwrap(), "concat"), 2 * 5);
}
