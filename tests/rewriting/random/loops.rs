//! Random graphs as the bodies of loops and branches, against their unrolled forms.

use super::dice::Dice;
use super::each_seed;
use super::generator::{self, Kind};
use crate::cpu::CPUS;
use crate::rewriting::{array, parse, public, run};
use gradloom::{Backend, Device, Numerics, Tensor};
use gradloom_ir::{Array, Axes, Body, Builder, Compare, Control, DType, Edge, Expr, Graph, Op};
use gradloom_ir::{Scalar, Scan, Span, Type};
use gradloom_passes::autodiff::{jvp, placeholder, vjp, vmap};

/// Builds the results of a loop or a branch on its operands.
type Form = for<'b> fn(&'b Builder, &Control, &[Expr<'b>]) -> Vec<Expr<'b>>;

/// Makes a body's results from its inputs, a next state and the outputs of a random graph.
type Finish = for<'b> fn(&[Expr<'b>], Vec<Expr<'b>>, Vec<Expr<'b>>) -> Vec<Expr<'b>>;

const AS_IT_IS: Form = |builder, control, operands| builder.control(control.clone(), operands);

/// `x` as a tensor of `ty`, cut or padded to fit. Floats are kept small, so that steps stay smooth.
pub(super) fn bent<'b>(x: Expr<'b>, ty: &Type) -> Expr<'b> {
    let flat = x.reshape(&[x.ty().elements()]).cast(ty.dtype);
    let flat = if ty.dtype.is_float() { flat.unary(gradloom_ir::Unary::Tanh) } else { flat };
    let edge = Edge { after: ty.elements(), ..Edge::default() };
    let padded = flat.pad(0, edge, Scalar::integer(ty.dtype, 1));
    padded.slice(0, Span::new(0, ty.elements())).reshape(&ty.shape)
}

/// A loop or a branch around a random graph, and the types of its operands.
fn random_control(dice: &Dice, kind: Kind) -> (Control, Vec<Type>) {
    let graph = generator::graph(dice, kind);
    let mut types = Vec::from_iter(graph.inputs().map(|(.., ty)| ty.clone()));
    let carried = dice.below(types.len().min(3) + 1);
    let body = |inputs: &[Type], finish: Finish| {
        let body = Graph::function(inputs, |builder, args| {
            let own = &args[inputs.len() - graph.inputs().count()..];
            let outputs = builder.inline(&graph, own);
            let next = own[..carried].iter().map(|old| bent(dice.pick(&outputs), &old.ty()));
            finish(args, next.collect(), outputs)
        });
        Body::new(body.unwrap()).unwrap()
    };
    let [bool, count] = [DType::Bool, DType::I32].map(|dtype| Type::new(dtype, &[]));
    match dice.below(4) {
        0 => {
            types.insert(0, bool);
            (
                Control::Cond(
                    [(); 2].map(|()| body(&types, |_, next, outputs| [next, outputs].concat())),
                ),
                types,
            )
        }
        1 => {
            types.splice(..0, [bool, count]);
            let step = body(&types, |args, next, _| {
                let count = args[1] + 1.0;
                [vec![count.compare(Compare::Lt, count.like(3.0)), count], next].concat()
            });
            (Control::While(Some(dice.below(4)), step), types)
        }
        _ => {
            let (length, scanned) = (1 + dice.below(3), dice.below(types.len() - carried + 1));
            let step = body(&types, |_, next, outputs| [next, outputs].concat());
            types[carried..][..scanned].iter_mut().for_each(|ty| *ty = ty.stacked(length));
            let scan = Scan { length, is_reversed: dice.one_in(2), carried, scanned };
            (Control::Scan(scan, step), types)
        }
    }
}

/// The results of `control`, from copies of its bodies.
fn unrolled<'b>(builder: &'b Builder, control: &Control, operands: &[Expr<'b>]) -> Vec<Expr<'b>> {
    let chosen = |holds: Expr<'b>, a: Vec<Expr<'b>>, b: Vec<Expr<'b>>| {
        Vec::from_iter(a.into_iter().zip(b).map(|(a, b)| holds.select(a, b)))
    };
    let [start, sequences, shared] = control.split(operands);
    let mut state = start.to_vec();
    match control {
        Control::Cond([a, b]) => {
            chosen(operands[0], builder.inline(a, operands), builder.inline(b, operands))
        }
        Control::While(bound, body) => (0..bound.unwrap()).fold(state, |state, _| {
            chosen(state[0], builder.inline(body, &[&state, shared].concat()), state)
        }),
        Control::Scan(scan, body) => {
            let mut rows = vec![Vec::new(); scan.length];
            for step in 0..scan.length {
                let at = if scan.is_reversed { scan.length - 1 - step } else { step };
                let slice =
                    |x: &Expr<'b>| x.slice(0, Span::new(at, 1)).reshape(&x.ty().row().shape);
                let slices = Vec::from_iter(sequences.iter().map(slice));
                state = builder.inline(body, &[&state, &slices, shared].concat());
                rows[at] = state.split_off(scan.carried);
            }
            let stack = |index: usize| {
                let parts =
                    rows.iter().map(|row| row[index].reshape(&row[index].ty().stacked(1).shape));
                builder.add(Op::Concat(0), &Vec::from_iter(parts))
            };
            state.extend((0..rows[0].len()).map(stack));
            state
        }
    }
}

/// A graph that is one random loop or branch, its unrolled form, and inputs for both.
fn sample(dice: &Dice) -> ([Graph; 2], Vec<Array>) {
    let (control, types) = random_control(dice, Kind::Any);
    let graphs = [AS_IT_IS, unrolled]
        .map(|form| Graph::function(&types, |builder, args| form(builder, &control, args)));
    (graphs.map(Result::unwrap), types.iter().map(|ty| dice.array(ty)).collect())
}

fn tensors(leaves: &[Array]) -> Vec<Tensor> {
    let tensor = |leaf: &Array| Tensor::from_bytes(leaf.ty().dtype, &leaf.ty().shape, leaf.view());
    leaves.iter().map(|leaf| tensor(leaf).unwrap()).collect()
}

#[test]
fn under_exact_the_interpreter_the_text_and_the_cpu_have_the_bits_of_the_unrolled_form() {
    each_seed(150, |dice| {
        let ([looped, unrolled], leaves) = sample(dice);
        let expected = run(&unrolled, &leaves);
        assert!(run(&parse(&looped.to_string()), &leaves) == expected, "{looped}");
        let program = public(&looped).compile(&dice.pick(&CPUS).1, Numerics::Exact).unwrap();
        let tensors = tensors(&leaves);
        let outputs = program.run(looped.inputs().map(|(_, name, _)| &**name).zip(&tensors));
        assert!(outputs.unwrap().iter().map(|(_, tensor)| array(tensor)).eq(expected), "{looped}");
    });
}

#[test]
fn on_the_gpu_each_kernel_keeps_its_bound_and_moved_data_keeps_its_bits() {
    // Many of the sequences and states are larger than the second's bindings.
    let gpu = || Device::builder().backend(Backend::Gpu);
    let devices = [gpu(), gpu().binding_limit(512)].map(|builder| builder.open().unwrap());
    each_seed(16, |dice| {
        let ([looped, _], leaves) = sample(dice);
        let device = dice.pick(&devices);
        let program = public(&looped).compile(&device, Numerics::default()).unwrap();
        let own = tensors(&leaves);
        let check = program.check(looped.inputs().map(|(_, name, _)| &**name).zip(&own)).unwrap();
        assert!(check.passed(), "{check}\n{looped}");
        let exact = public(&looped).compile(&device, Numerics::Exact).unwrap();
        let outputs = exact.run(looped.inputs().map(|(_, name, _)| &**name).zip(&own)).unwrap();
        assert!(
            outputs.iter().map(|(_, tensor)| array(tensor)).eq(run(&looped, &leaves)),
            "{looped}"
        );

        // A loop that delays a sequence by one step does no arithmetic, so the GPU may run it.
        let row = dice.pick(&leaves).ty().clone();
        let types = [row.clone(), row.stacked(5)];
        let delay = Graph::function(&[row.clone(), row], |_, args| vec![args[1], args[0]]);
        let scan = Scan { length: 5, is_reversed: dice.one_in(2), carried: 1, scanned: 1 };
        let control = Control::Scan(scan, Body::new(delay.unwrap()).unwrap());
        let graph =
            Graph::function(&types, |builder, args| builder.control(control, args)).unwrap();
        let leaves = types.each_ref().map(|ty| dice.array(ty));
        let program = public(&graph).compile(&device, Numerics::default()).unwrap();
        let own = tensors(&leaves);
        let outputs = program.run(["0", "1"].into_iter().zip(&own)).unwrap();
        assert!(
            outputs.iter().map(|(_, tensor)| array(tensor)).eq(run(&graph, &leaves)),
            "{graph}"
        );
    });
}

/// For two examples, a sum of the squared results of `form`, its slope along the operands
/// themselves in both modes, and its curvature.
fn derivatives(control: &Control, types: &[Type], form: Form) -> Graph {
    let batches = Vec::from_iter(types.iter().map(|ty| ty.stacked(2)));
    let graph = Graph::function(&batches, |builder, batches| {
        let examples = Vec::from_iter(types.iter().map(|ty| placeholder(builder, ty.clone())));
        let scalar = |value: f64| builder.fill(value, &Type::new(DType::F64, &[]));
        let (zero, one, scale) = (scalar(0.0), scalar(1.0), scalar(1.0).apply(Op::Barrier));
        let scaled = examples.iter().map(|&x| if x.dtype().is_float() { x * scale } else { x });
        let results = form(builder, control, &Vec::from_iter(scaled));
        let floats = results.into_iter().filter(|y| y.dtype().is_float());
        let loss = floats
            .fold(zero, |sum, y| sum + (y * y).sum(&Axes::from_iter(0..y.rank())).reshape(&[]));
        let reverse = |y| vjp(&[(y, one)], &[scale])[0].unwrap_or(zero);
        let slope = reverse(loss);
        let all = [loss, slope, jvp(&[(scale, one)], &[loss])[0].unwrap_or(zero), reverse(slope)];
        let seeds = Vec::from_iter(examples.into_iter().zip(batches.iter().copied()));
        let batched = vmap(2, &seeds, &all).into_iter().zip(all);
        batched.map(|(batch, shared)| batch.unwrap_or_else(|| shared.broadcast(&[2]))).collect()
    });
    graph.unwrap()
}

#[test]
fn derivatives_to_second_order_and_their_batches_are_those_of_the_unrolled_form() {
    let compared = each_seed(100, |dice| {
        let (control, types) = random_control(dice, Kind::Differentiable);
        let leaves = Vec::from_iter(types.iter().map(|ty| dice.array(&ty.stacked(2))));
        let [got, expected] = [AS_IT_IS, unrolled].map(|form| {
            let outputs = run(&derivatives(&control, &types, form), &leaves);
            Vec::from_iter(outputs.iter().flat_map(Array::scalars).map(Scalar::to_f64))
        });
        let scale = expected.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
        let agree = |a: &[f64], b: &[f64], share: f64| {
            a.iter().zip(b).all(|(a, b)| (a - b).abs() < share * scale)
        };
        // Only the unrolled form decides whether a graph counts. It also takes the steps that the
        // other leaves out, where NaNs may arise, and its two modes differ where sums cancel.
        let is_sound = expected.iter().all(|value| value.is_finite())
            && agree(&expected[2..4], &expected[4..6], 1e-13);
        assert!(!is_sound || agree(&got, &expected, 1e-9), "{got:?} is not {expected:?}");
        is_sound
    });
    assert!(compared.iter().filter(|&&counts| counts).count() * 4 >= compared.len() * 3);
}
