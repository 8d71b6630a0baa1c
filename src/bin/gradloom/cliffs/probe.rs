//! Tracing an op or its gradient, and counting the least work that it takes. The counts come from
//! the operands, the results and the op's mathematics, so that no plan can flatter them.

use crate::Outcome;
use gradloom::DType::{F32, I32, U32};
use gradloom::{DType, Graph, Tracer, Value, trace, vjp};
use std::cell::{Cell, RefCell};

/// Records one op on the operands that it asks for, and gives its result.
pub type Body = for<'t> fn(&Probe<'t>) -> Value<'t>;

/// An input, and how to fill it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Integers are drawn from zero up to this. Floats lie between -1 and 1.
    pub bound: usize,
}

impl Operand {
    pub fn bytes(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub flops: f64,
    /// The bytes that must be read or written.
    pub traffic: usize,
    /// The bytes of all operands and results.
    pub held: usize,
}

pub struct Traced {
    pub graph: Graph,
    pub operands: Vec<Operand>,
    pub work: Work,
}

/// What an entry of the table makes its operands with, and tells of its work.
pub struct Probe<'t> {
    pub t: &'t Tracer,
    /// The entry's shape, at the size that is being traced.
    pub shape: Vec<usize>,
    operands: RefCell<Vec<(Operand, Value<'t>)>>,
    flops: Cell<f64>,
    /// The bytes of operands that the op need not read.
    unread: Cell<usize>,
    positions: Cell<Option<Value<'t>>>,
}

impl<'t> Probe<'t> {
    pub fn dims<const RANK: usize>(&self) -> [usize; RANK] {
        self.shape[..].try_into().expect("the table gives an op shapes of the rank that it takes")
    }

    /// A new f32 operand of the entry's shape.
    pub fn x(&self) -> Value<'t> {
        self.floats(&self.shape)
    }

    pub fn floats(&self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.operand(F32, shape, 0)
    }

    /// Positions in an axis of this `length`, at random.
    pub fn indices(&self, shape: impl AsRef<[usize]>, length: usize) -> Value<'t> {
        self.operand(I32, shape, length)
    }

    pub fn key(&self) -> Value<'t> {
        self.operand(U32, [2], i32::MAX as usize)
    }

    pub fn operand(&self, dtype: DType, shape: impl AsRef<[usize]>, bound: usize) -> Value<'t> {
        let mut operands = self.operands.borrow_mut();
        let name = format!("x{}", operands.len());
        let value = self.t.input(&name, dtype, &shape);
        operands.push((Operand { name, dtype, shape: shape.as_ref().into(), bound }, value));
        value
    }

    /// Counts so many multiply-adds for each element of `value`.
    pub fn products(&self, value: Value<'t>, terms: usize) -> Value<'t> {
        self.flops.set(self.flops.get() + 2.0 * elements(value) as f64 * terms as f64);
        value
    }

    /// The result of `pick`, which reads no more elements of `whole` than it gives.
    pub fn part(&self, whole: Value<'t>, pick: impl FnOnce(Value<'t>) -> Value<'t>) -> Value<'t> {
        let part = pick(whole);
        self.unread.set(self.unread.get() + bytes(whole).saturating_sub(bytes(part)));
        part
    }

    /// The values of a sort, whose positions are a result too.
    pub fn ranked(&self, (values, positions): (Value<'t>, Value<'t>)) -> Value<'t> {
        self.positions.set(Some(positions));
        values
    }

    fn float_operands(&self) -> Vec<Value<'t>> {
        let operands = self.operands.borrow();
        operands.iter().map(|&(_, value)| value).filter(|value| value.dtype().is_float()).collect()
    }

    fn operand_bytes(&self) -> usize {
        self.operands.borrow().iter().map(|(operand, _)| operand.bytes()).sum()
    }

    /// Outputs the results, and gives their bytes.
    fn output(&self, results: impl IntoIterator<Item = Value<'t>>) -> usize {
        let output = |(number, result)| {
            self.t.output(&format!("y{number}"), result);
            bytes(result)
        };
        results.into_iter().enumerate().map(output).sum()
    }

    fn forward(&self, y: Value<'t>) -> Work {
        let held = self.operand_bytes() + self.output([y].into_iter().chain(self.positions.get()));
        Work { flops: self.flops.get(), traffic: held - self.unread.get(), held }
    }

    /// The gradients by all float operands. Those need not be read, as a linear op's are not.
    fn backward(&self, y: Value<'t>) -> Option<Work> {
        let sources = self.float_operands();
        if sources.is_empty() || !y.dtype().is_float() {
            return None;
        }
        let cotangent = self.operand(y.dtype(), y.shape(), 0);
        let held = self.operand_bytes() + self.output(vjp(y, &sources, cotangent));
        let unread: usize = sources.iter().copied().map(bytes).sum();
        // Each of a product's two factors has a gradient that is a product as large.
        let flops = self.flops.get() * sources.len().min(2) as f64;
        Some(Work { flops, traffic: held - unread, held })
    }
}

/// The op at `shape`, or its gradient. There is none of an op without float operands and result.
pub fn probe(body: Body, shape: Vec<usize>, is_gradient: bool) -> Outcome<Option<Traced>> {
    let mut operands = Vec::new();
    let mut work = None;
    let graph = trace(|t| {
        let probe = Probe {
            t,
            shape,
            operands: RefCell::default(),
            flops: Cell::default(),
            unread: Cell::default(),
            positions: Cell::default(),
        };
        let y = body(&probe);
        work = if is_gradient { probe.backward(y) } else { Some(probe.forward(y)) };
        operands.extend(probe.operands.take().into_iter().map(|(operand, _)| operand));
    })?;
    Ok(work.map(|work| Traced { graph, operands, work }))
}

fn elements(value: Value<'_>) -> usize {
    value.shape().iter().product()
}

fn bytes(value: Value<'_>) -> usize {
    value.dtype().size() * elements(value)
}
