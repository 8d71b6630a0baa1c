//! `scan` and `for_loop` against a Rust `for`, bit for bit under Exact.

use super::dice::Dice;
use super::each_seed;
use super::generator::{self, Kind};
use super::loops::bent;
use crate::rewriting::{parse, public, run};
use gradloom::DType::F32;
use gradloom::{Tracer, Value, grad, hvp, jvp, trace};
use gradloom_ir::{Array, Graph, Scalar, Type};

/// Each value is a vector of this length.
const WIDTH: usize = 4;
/// The inputs that are single vectors, and those that are sequences.
const VECTORS: usize = 4;
const SEQUENCES: usize = 2;
/// From this length on, `scan` makes a loop even if its first steps differ.
const LONG: usize = 36;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Unrolled,
    ForLoop,
    Scan,
}

impl Form {
    fn run<'t>(
        self,
        start: Vec<Value<'t>>,
        sequences: Vec<Value<'t>>,
        step: impl Fn(Vec<Value<'t>>, Vec<Value<'t>>) -> (Vec<Value<'t>>, Vec<Value<'t>>),
    ) -> (Vec<Value<'t>>, Vec<Value<'t>>) {
        let t = start[0].tracer();
        match self {
            Form::Unrolled => unrolled(t, start, &sequences, step),
            Form::ForLoop => t.for_loop(sequences[0].dim(0), start, sequences, step),
            Form::Scan => t.scan(start, sequences, step),
        }
    }
}

/// An op on two vectors.
#[derive(Clone, Copy, Debug)]
enum Mix {
    Add,
    Multiply,
    Sine,
    /// Its slope is infinite where the operand is negative.
    Root,
    /// It gives cotangents of both zeros.
    Choose,
    /// Its operands' terms are stretches.
    Splice,
    /// Its first operand's term is one stretch.
    Scale,
    /// A random graph of any differentiable ops.
    Graph,
    /// An inner loop, from the first operand and with the second captured.
    Loop,
}

/// Ops, each on two earlier values by their positions.
type Ops = Vec<(Mix, usize, usize)>;

/// A loop with work before and after it. Positions in its step count the state, the slices, the
/// captured values and then the step's own.
#[derive(Debug)]
struct Recipe {
    length: usize,
    /// Whether the loop is in a block of `recompute`.
    is_recomputed: bool,
    before: Ops,
    start: Vec<usize>,
    sequences: Vec<usize>,
    captured: Vec<usize>,
    step: Ops,
    next: Vec<usize>,
    rows: Vec<usize>,
    /// The terms of the loss, among the last state, a sum of each stack and the earlier values.
    loss: Ops,
    /// The inputs that derivatives are taken by.
    sources: Vec<usize>,
}

impl Recipe {
    fn new(dice: &Dice, length: usize) -> Recipe {
        use Mix::*;
        let mixes =
            [Add, Add, Multiply, Multiply, Sine, Sine, Root, Choose, Splice, Scale, Graph, Loop];
        let op = |values: usize| (dice.pick(&mixes), dice.below(values), dice.below(values));
        let ops = |given: usize, count: usize| Vec::from_iter((given..given + count).map(op));
        let some =
            |count: usize, among: usize| Vec::from_iter((0..count).map(|_| dice.below(among)));
        let before = ops(VECTORS, dice.below(3));
        let outside = VECTORS + before.len();
        let [carried, scanned, shared] = [3, 2, 2].map(|most| 1 + dice.below(most));
        let inputs = carried + scanned + shared;
        let step = ops(inputs, 2 + dice.below(6));
        let result = |_| match dice.one_in(5) {
            true => dice.below(inputs),
            false => inputs + dice.below(step.len()),
        };
        let next = Vec::from_iter((0..carried).map(result));
        let rows = Vec::from_iter((0..dice.below(3)).map(result));
        let results = carried + rows.len();
        // Under `recompute`, a captured value that is a row gets its terms in another order.
        let computes_rows = rows.iter().all(|&row| row >= inputs);
        let term = |_| (dice.pick(&mixes), dice.below(results), dice.below(results + outside));
        Recipe {
            length,
            before,
            start: some(carried, outside),
            sequences: some(scanned, SEQUENCES),
            captured: some(shared, outside),
            loss: (0..=dice.below(3)).map(term).collect(),
            step,
            next,
            rows,
            sources: (0..VECTORS + SEQUENCES).filter(|&at| at == 0 || !dice.one_in(3)).collect(),
            is_recomputed: dice.one_in(8) && computes_rows,
        }
    }

    fn loss<'t>(&self, form: Form, inner: &gradloom::Graph, inputs: &[Value<'t>]) -> Value<'t> {
        let t = inputs[0].tracer();
        let mix = |values: &[Value<'t>], &(mix, a, b): &(Mix, usize, usize)| {
            let (a, b) = (values[a], values[b]);
            match mix {
                Mix::Add => a + b,
                Mix::Multiply => a * b.sin(),
                Mix::Sine => (a - b * 0.5).sin(),
                Mix::Root => (a * a.greater(0.0).cast(F32) + 0.0).sqrt(),
                Mix::Choose => a.greater(b).select(-a, b),
                Mix::Splice => t.concat(&[a.slice(0, 2..), b.slice(0, ..2)], 0),
                Mix::Scale => a.at(0, 1).sin() * b,
                Mix::Graph => t.call(inner, [("0", a), ("1", b)]).get("0"),
                Mix::Loop => {
                    let step = |h: Vec<Value<'t>>, _| (vec![(h[0] * b).sin() + h[0] * 0.5], vec![]);
                    form.run(vec![a], vec![t.arange(2)], step).0[0]
                }
            }
        };
        let with = |mut values: Vec<Value<'t>>, ops: &Ops| {
            ops.iter().for_each(|op| values.push(mix(&values, op)));
            values
        };
        let outside = with(inputs[..VECTORS].to_vec(), &self.before);
        let step = |state: Vec<Value<'t>>, slices: Vec<Value<'t>>| {
            let values = with([state, slices, at(&outside, &self.captured)].concat(), &self.step);
            (at(&values, &self.next), at(&values, &self.rows))
        };
        let (start, sequences) =
            (at(&outside, &self.start), at(&inputs[VECTORS..], &self.sequences));
        let whole = |start| form.run(start, sequences, step);
        let (last, stacks) =
            if self.is_recomputed { t.recompute(start, whole) } else { whole(start) };
        let sums = stacks.iter().map(|&stack| (stack * inputs[VECTORS]).sum(0));
        let values = [last, sums.collect(), outside].concat();
        let terms = self.loss.iter().map(|op| mix(&values, op).sin().sum(..));
        terms.reduce(|sum, term| sum + term).unwrap()
    }

    /// The graph of what `derive` makes of the loss and its sources.
    fn graph(&self, form: Form, inner: &gradloom::Graph, derive: Derive) -> Graph {
        let graph = trace(|t| {
            let input = |(at, ty): (usize, Type)| t.input(&at.to_string(), F32, ty.shape);
            let inputs = Vec::from_iter(self.input_types().enumerate().map(input));
            let outputs = derive(self.loss(form, inner, &inputs), at(&inputs, &self.sources));
            outputs.into_iter().enumerate().for_each(|(at, y)| t.output(&at.to_string(), y));
        });
        parse(&graph.unwrap().to_string())
    }

    fn input_types(&self) -> impl Iterator<Item = Type> {
        let vector = Type::new(F32, &[WIDTH]);
        let sequences = std::iter::repeat_n(vector.stacked(self.length), SEQUENCES);
        std::iter::repeat_n(vector, VECTORS).chain(sequences)
    }
}

type Derive = for<'t> fn(Value<'t>, Vec<Value<'t>>) -> Vec<Value<'t>>;

fn at<'t>(values: &[Value<'t>], positions: &[usize]) -> Vec<Value<'t>> {
    positions.iter().map(|&position| values[position]).collect()
}

fn unrolled<'t>(
    t: &'t Tracer,
    mut state: Vec<Value<'t>>,
    sequences: &[Value<'t>],
    step: impl Fn(Vec<Value<'t>>, Vec<Value<'t>>) -> (Vec<Value<'t>>, Vec<Value<'t>>),
) -> (Vec<Value<'t>>, Vec<Value<'t>>) {
    let mut steps = Vec::new();
    for number in 0..sequences[0].dim(0) {
        let (next, rows) =
            step(state, sequences.iter().map(|x| x.at(0, number as isize)).collect());
        state = next;
        steps.push(rows);
    }
    let stack = |at: usize| t.stack(&Vec::from_iter(steps.iter().map(|rows| rows[at])), 0);
    (state, (0..steps[0].len()).map(stack).collect())
}

/// A random graph, as a function from two vectors to one.
fn inner_graph(dice: &Dice) -> gradloom::Graph {
    let graph = generator::graph(dice, Kind::Differentiable);
    let vector = Type::new(F32, &[WIDTH]);
    let function = Graph::function(&[vector.clone(), vector.clone()], |builder, args| {
        let inputs = Vec::from_iter(graph.inputs().map(|(.., ty)| bent(dice.pick(args), ty)));
        vec![bent(dice.pick(&builder.inline(&graph, &inputs)), &vector)]
    });
    public(&function.unwrap())
}

/// For a random recipe, the numbers of `form` and those of the unrolled steps.
fn compare(dice: &Dice, form: Form, derive: Derive) -> (Recipe, [Vec<f64>; 2]) {
    let length = if form == Form::Scan { LONG + dice.below(2) } else { 1 + dice.below(7) };
    let (recipe, inner) = (Recipe::new(dice, length), inner_graph(dice));
    let leaves = Vec::from_iter(recipe.input_types().map(|ty| dice.array(&ty)));
    let numbers = [form, Form::Unrolled].map(|form| {
        let outputs = run(&recipe.graph(form, &inner, derive), &leaves);
        Vec::from_iter(outputs.iter().flat_map(Array::scalars).map(Scalar::to_f64))
    });
    (recipe, numbers)
}

fn assert_same_bits(dice: &Dice, form: Form, derive: Derive) {
    let (recipe, [got, expected]) = compare(dice, form, derive);
    let is_same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    let differences = got.iter().zip(&expected).enumerate().filter(|&(_, pair)| !is_same(pair));
    let differences = Vec::from_iter(differences.take(4));
    assert!(differences.is_empty(), "{form:?} gives {differences:?} for {recipe:?}");
}

#[test]
fn values_and_both_modes_have_the_bits_of_the_unrolled_steps() {
    let both_modes: Derive = |loss, sources| {
        [vec![loss, jvp(loss, &sources, sources.clone())], grad(loss, &sources)].concat()
    };
    each_seed(400, |dice| assert_same_bits(dice, Form::ForLoop, both_modes));
    each_seed(40, |dice| assert_same_bits(dice, Form::Scan, both_modes));
}

#[test]
fn so_does_forward_mode_of_a_gradient() {
    let curvature: Derive = |loss, sources| {
        let along = |slope| jvp(slope, &sources, sources.clone());
        grad(loss, &sources).into_iter().map(along).collect()
    };
    each_seed(60, |dice| assert_same_bits(dice, Form::ForLoop, curvature));
    each_seed(4, |dice| assert_same_bits(dice, Form::Scan, curvature));
}

#[test]
fn reverse_mode_of_a_gradient_differs_only_by_rounding() {
    let compared = each_seed(100, |dice| {
        let curvature: Derive = |loss, sources| hvp(loss, &sources, sources.clone());
        let (recipe, [got, expected]) = compare(dice, Form::ForLoop, curvature);
        let is_finite = expected.iter().all(|value| value.is_finite());
        let scale = expected.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
        let agree = got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4 * scale);
        assert!(agree || !is_finite, "{got:?} is not {expected:?} for {recipe:?}");
        is_finite
    });
    assert!(compared.iter().filter(|&&counts| counts).count() * 2 >= compared.len());
}
