//! Rewrites, and random graphs through the whole compiler.

mod envelope;
mod experts;
mod fusion;
#[cfg(all(feature = "hub", feature = "onnx"))]
mod minilm;
mod padded_sums;
mod random;
mod rules;
mod simplifying;
mod size;
mod stacked_sums;
mod stages;
mod windows;

use gradloom::DType::{self, Bool, F32};
use gradloom::{Parameter, Tensor, Tracer, Value, trace};
use gradloom_ir::{Array, Graph, Op, Type, interpreter, text};
use std::cell::Cell;

/// Declares inputs and constants without naming or seeding them.
struct Leaves<'t> {
    t: &'t Tracer,
    count: Cell<u64>,
}

impl<'t> Leaves<'t> {
    fn next(&self) -> u64 {
        self.count.replace(self.count.get() + 1)
    }

    fn of(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.t.input(&format!("x{}", self.next()), dtype, shape)
    }

    fn x(&self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.of(F32, shape)
    }

    fn parameter(&self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.t.parameter(&Parameter::new(
            &format!("p{}", self.next()),
            Tensor::full(F32, shape, 0.0).unwrap(),
        ))
    }

    fn constant(&self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.t.constant(&Tensor::uniform(shape, 0.5..2.0, self.next()).unwrap())
    }
}

/// The IR of a function with one output.
fn graph(output: impl for<'t> FnOnce(&Leaves<'t>) -> Value<'t>) -> Graph {
    parse(
        &trace(|t| t.output("y", output(&Leaves { t, count: Cell::new(0) }))).unwrap().to_string(),
    )
}

pub fn parse(text: &str) -> Graph {
    text::parse(text, |_| Err("every constant has its values".into())).unwrap()
}

/// The graph as a user would hold it.
pub fn public(graph: &Graph) -> gradloom::Graph {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("gradloom 1\n{graph}end")).unwrap();
    gradloom::Graph::load(file).unwrap()
}

pub fn array(tensor: &Tensor) -> Array {
    Array::build(Type::new(tensor.dtype(), tensor.shape()), |bytes: &mut [u8]| {
        bytes.copy_from_slice(&tensor.to_bytes().unwrap())
    })
}

/// Seeded values for a graph's inputs and parameters. A mask hides the whole of its first row.
fn leaves(graph: &Graph) -> Vec<Array> {
    let leaf = |(ty, seed): (&Type, u64)| {
        let normal = Tensor::normal(&ty.shape, 1.0, seed).unwrap();
        if ty.dtype != Bool {
            return array(&normal).cast(ty.dtype);
        }
        let (values, row) = (normal.to_vec::<f32>().unwrap(), ty.shape[ty.rank() - 1]);
        let mask: Vec<bool> =
            values.iter().enumerate().map(|(at, &value)| at >= row && value > -0.5).collect();
        array(&Tensor::new(&mask, &ty.shape).unwrap())
    };
    let leaves =
        graph.nodes.iter().filter(|node| matches!(node.op, Op::Input(..) | Op::Parameter(..)));
    leaves.map(|node| &node.ty).zip(0..).map(leaf).collect()
}

fn run(graph: &Graph, leaves: &[Array]) -> Vec<Array> {
    graph.verify().unwrap();
    interpreter::run(graph, leaves).unwrap()
}

/// The names of the ops that compute or move something.
fn work(graph: &Graph) -> Vec<&'static str> {
    let work = graph.nodes.iter().filter(|node| !node.args.is_empty() && !node.op.has_results());
    work.map(|node| graph.name_of(node)).collect()
}
