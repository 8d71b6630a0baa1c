//! A graph as a StableHLO module, in MLIR's text form.
//!
//! Where StableHLO leaves a result to the implementation and the IR does not, the module spells the
//! IR's out. Fusion, layout and the order of sums are left to the compiler that reads it.

mod control;
mod convolution;
mod elementwise;
mod function;
mod indexing;
mod linalg;
mod sums;
mod syntax;
mod windows;

use convolution::Convolution;
use function::{Function, Value};
use gradloom_ir::{Composite, DType, Error, Graph, Id, Node, Op, Port, Span, Type};
use std::collections::HashMap;
use syntax::{Quoted, TensorType, list};

/// The module of a valid graph. Its function `main` takes the inputs and then the parameters, and
/// gives the outputs.
///
/// Each argument and result has its name in the attribute `gradloom.name`. The graph's effects and
/// the bounds of its while loops must have been lowered, and `assertions` are the messages that its
/// status refers to.
pub fn module(graph: &Graph, assertions: &[&str]) -> Result<String, Error> {
    let graph = graph.decomposed(has_op)?;
    let function = Function::default();
    let named = |ty: &Type, name: String| {
        format!("{} {{gradloom.name = {}}}", TensorType(ty), Quoted(&name))
    };
    let mut values: Vec<Option<Value<'_>>> = vec![None; graph.nodes.len()];

    let inputs = graph.inputs().map(|(id, name, ty)| (id, format!("input/{name}"), ty));
    let parameters = graph.parameters().map(|(id, name, ty)| (id, format!("parameter/{name}"), ty));
    let arguments = one_a_line(inputs.chain(parameters).map(|(id, name, ty)| {
        format!("{}: {}", values[id.index()].insert(function.declare(ty.clone())), named(ty, name))
    }));
    let results = one_a_line(
        graph.outputs.iter().map(|output| named(&graph[output.value].ty, name(&output.port))),
    );

    let returned = print(&function, &graph, values)?;
    let body = function.finish(&returned);
    let attributes = match assertions {
        [] => String::new(),
        _ => format!(
            " attributes {{gradloom.assertions = [{}]}}",
            list(assertions.iter().map(|text| Quoted(text)))
        ),
    };
    Ok(format!(
        "module @gradloom{attributes} {{\n  func.func public @main({arguments}) -> ({results}) \
         {{\n{body}  }}\n}}\n"
    ))
}

/// Whether StableHLO has an op for a composite.
fn has_op(op: &Composite) -> bool {
    matches!(op, Composite::Fourier(_))
}

/// Prints the ops of a graph that has no other composites, and gives its outputs. `values` has those of its
/// leaves.
fn print<'f>(
    function: &'f Function,
    graph: &Graph,
    mut values: Vec<Option<Value<'f>>>,
) -> Result<Vec<Value<'f>>, Error> {
    let known =
        |values: &[Option<_>], id: &Id| values[id.index()].expect("operands are printed first");
    let mut results: HashMap<Id, Vec<Value<'f>>> = HashMap::new();
    for Step { id, operands, convolution } in steps(graph) {
        let node = &graph[id];
        if let Op::Result(index, _) = node.op {
            values[id.index()] = Some(results[&node.args[0]][index]);
            continue;
        }
        let args = Vec::from_iter(operands.iter().map(|id| known(&values, id)));
        if let Op::Control(op) = &node.op {
            results.insert(id, control::lower(function, op, &args)?);
            continue;
        }
        if let Op::Composite(Composite::Fourier(op)) = node.op {
            results.insert(id, linalg::fourier(op, &args));
            continue;
        }
        values[id.index()] = Some(match convolution {
            Some(convolution) => convolution.lower(args[0], args[1], &node.ty),
            None => lower(function, node, &args)?,
        });
    }
    Ok(graph.outputs.iter().map(|output| known(&values, &output.value)).collect())
}

fn name(port: &Port) -> String {
    match port {
        Port::Result(name) => format!("output/{name}"),
        Port::Update(name) => format!("parameter/{name}"),
        Port::Watch(number, name) => format!("watch/{number}/{name}"),
        Port::Failure => "status/failure".into(),
        Port::Offender(dtype) => format!("status/{dtype}"),
    }
}

fn one_a_line(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items.map(|item| format!("\n    {item}"))).join(",") + "\n  "
}

/// A node to print, and the nodes that it reads.
struct Step {
    id: Id,
    operands: Vec<Id>,
    convolution: Option<Convolution>,
}

/// What the outputs need, in order. The windows that a convolution absorbs are not among it.
fn steps(graph: &Graph) -> Vec<Step> {
    let mut is_needed = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| is_needed[output.value.index()] = true);
    let mut steps = Vec::new();
    for (id, node) in graph.iter().rev() {
        if is_needed[id.index()] && !matches!(node.op, Op::Input(..) | Op::Parameter(..)) {
            let convolution = Convolution::find(graph, node);
            let operands =
                convolution.as_ref().map_or(node.args.to_vec(), |found| found.operands.to_vec());
            operands.iter().for_each(|operand| is_needed[operand.index()] = true);
            steps.push(Step { id, operands, convolution });
        }
    }
    steps.reverse();
    steps
}

fn lower<'f>(function: &'f Function, node: &Node, args: &[Value<'f>]) -> Result<Value<'f>, Error> {
    let ty = &node.ty;
    let refusal = || Error {
        message: format!("{} has no form in StableHLO", node.op.name()),
        origin: node.origin.clone(),
    };
    let reads_nothing = args.iter().any(|arg| arg.ty().elements() == 0);
    Ok(match &node.op {
        Op::Input(..)
        | Op::Parameter(..)
        | Op::Composite(_)
        | Op::Control(_)
        | Op::Result(..)
        | Op::Pullback(_)
        | Op::Assert(_)
        | Op::Watch(_) => return Err(refusal()),
        // StableHLO refuses many ops on empty tensors.
        _ if ty.elements() == 0 => function.zeros(ty),
        Op::Dot(_) | Op::Fold(..) | Op::Gather(_) if reads_nothing => function.zeros(ty),
        Op::Scatter(..) if reads_nothing => args[0],

        // How MLIR packs the bytes of an i1 constant differs between its versions.
        Op::Constant(array) if ty.dtype == DType::Bool => {
            function.constant(&array.cast(DType::U8)).convert(ty.dtype)
        }
        Op::Constant(array) => function.constant(array),
        Op::Fill(value, shape) => function.fill(*value, shape),
        Op::Iota(_) => function.iota(ty, 0),
        &Op::Map(op) => elementwise::map(op, args),

        Op::Reshape(shape) => args[0].reshape(shape),
        Op::Transpose(order) => args[0].transpose(order),
        Op::Broadcast(shape) => args[0].broadcast(shape),
        Op::Slice(spans) => args[0].slice(spans),
        &Op::Reverse(axis) => args[0].reverse(&[axis]),
        Op::Pad(edges, value) => args[0].pad(edges, *value),
        &Op::Unfold(window) => windows::unfold(args[0], window, ty),
        &Op::Fold(window, _) => windows::fold(args[0], window, ty),
        &Op::Concat(axis) => function.concatenate(args, axis),

        Op::Reduce(reduction, axes) => sums::reduce(args[0], *reduction, axes).reshape(&ty.shape),
        &Op::CumSum(axis) => sums::cumsum(args[0], axis),
        Op::Dot(contraction) => sums::dot(args[0], args[1], contraction),

        &Op::Gather(axis) => indexing::gather(args[0], args[1], axis),
        &Op::Scatter(axis, reduction) => {
            indexing::scatter(args[0], args[1], args[2], axis, reduction)
        }
        &Op::ArgSort { axis, descending } => indexing::argsort(args[0], axis, descending),
        &Op::Linalg(op) => linalg::routine(op, args, ty).ok_or_else(refusal)?,

        Op::StopGradient | Op::Custom(..) => args[0],
        Op::Barrier => args[0].apply("optimization_barrier", &[]),
        &Op::Page { start, length } => {
            args[0].reshape(&[args[0].ty().elements()]).slice(&[Span::new(start, length)])
        }
    })
}
