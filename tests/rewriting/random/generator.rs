//! Random graphs. Each step takes earlier values, bends them to fit an op, and keeps the result.

use super::dice::Dice;
use super::steps::STEPS;
use gradloom_ir::{Builder, DType, Expr, Graph, Op, Port, Shape, Type};
use std::cell::RefCell;

const STEP_COUNT: usize = 10;
const MOST_ELEMENTS: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Every op and dtype.
    Any,
    /// Floats are f64 and stay inside each function's domain, and no derivative is stopped.
    Differentiable,
}

pub struct Generator<'b> {
    pub builder: &'b Builder,
    pub dice: &'b Dice,
    pub kind: Kind,
    /// Each value so far, and whether a later step has taken it.
    values: RefCell<Vec<(Expr<'b>, bool)>>,
}

pub fn graph(dice: &Dice, kind: Kind) -> Graph {
    let builder = Builder::default();
    let generator = Generator { builder: &builder, dice, kind, values: RefCell::default() };
    let first =
        generator.input(Type { dtype: generator.dtype(|_| true), shape: generator.shape() });
    generator.values.borrow_mut().push((first, false));
    while generator.values.borrow().len() <= STEP_COUNT {
        let (_, step) = STEPS
            .iter()
            .flat_map(|step| [step].repeat(step.0))
            .cycle()
            .nth(dice.below(1 << 12))
            .unwrap();
        let value = step(&generator);
        if value.ty().elements() <= MOST_ELEMENTS {
            generator.values.borrow_mut().push((value, false));
        }
    }
    for (position, (value, is_taken)) in generator.values.take().into_iter().enumerate() {
        if !is_taken || dice.one_in(8) {
            builder.output(Port::Result(format!("y{position}").into()), value);
        }
    }
    builder.finish().unwrap().prune(|_| false)
}

impl<'b> Generator<'b> {
    pub fn length(&self) -> usize {
        if self.kind == Kind::Any && self.dice.one_in(100) {
            0
        } else {
            self.dice.stretched(self.dice.pick(&[1, 2, 3, 4, 4, 5, 8, 13]))
        }
    }

    fn shape(&self) -> Shape {
        match self.dice.below(8) {
            0 => [self.length().min(3), self.dice.stretched(self.dice.pick(&[64, 257, 300]))][..]
                .into(),
            _ => (0..self.dice.pick(&[1, 2, 2, 3, 3])).map(|_| self.length()).collect(),
        }
    }

    /// A dtype that `accepts` takes. Most kernels are for f32, so it comes up most.
    pub fn dtype(&self, accepts: impl Fn(DType) -> bool) -> DType {
        let weighted = match self.kind {
            Kind::Any => [DType::ALL, &[DType::F32; 8]].concat(),
            Kind::Differentiable => {
                [&[DType::I32, DType::U32, DType::Bool], &[DType::F64; 16][..]].concat()
            }
        };
        self.dice.pick(&weighted.into_iter().filter(|&dtype| accepts(dtype)).collect::<Vec<_>>())
    }

    fn input(&self, ty: Type) -> Expr<'b> {
        self.builder.add(Op::Input(format!("x{}", self.builder.next_id().index()).into(), ty), &[])
    }

    fn take(&self, position: usize) -> Expr<'b> {
        let (value, is_taken) = &mut self.values.borrow_mut()[position];
        *is_taken = true;
        *value
    }

    /// An earlier value, most often the latest, in a dtype that `accepts` takes and with at least
    /// `rank` axes.
    pub fn value(&self, rank: usize, accepts: impl Fn(DType) -> bool) -> Expr<'b> {
        let count = self.values.borrow().len();
        let x = match self.dice.below(8) {
            0 => self.input(Type { dtype: self.dtype(&accepts), shape: self.shape() }),
            1 | 2 => self.take(self.dice.below(count)),
            _ => self.take(count - 1),
        };
        let x = if accepts(x.dtype()) { x } else { x.cast(self.dtype(accepts)) };
        x.reshape(&[vec![1; rank.saturating_sub(x.rank())], x.shape().to_vec()].concat())
    }

    /// A value of exactly `ty`: an earlier one, or a leaf that may be broadcast.
    pub fn of(&self, ty: &Type) -> Expr<'b> {
        let fits =
            |&position: &usize| self.values.borrow()[position].0.ty().elements() == ty.elements();
        let earlier: Vec<usize> = (0..self.values.borrow().len()).filter(fits).collect();
        let narrow =
            ty.shape.iter().map(|&length| if self.dice.one_in(4) { 1 } else { length }).collect();
        let narrow = Type { dtype: ty.dtype, shape: narrow };
        let leaf = match self.dice.below(12) {
            0..4 if !earlier.is_empty() => {
                self.take(self.dice.pick(&earlier)).reshape(&ty.shape).cast(ty.dtype)
            }
            4 => self.builder.fill(self.dice.pick(&[0.0, -0.0, 1.0, 2.0, 0.5, -3.0]), ty),
            5 => self.builder.add(Op::Constant(self.dice.array(&narrow)), &[]),
            6 if ty.rank() > 0 => {
                self.builder.iota(&ty.shape, self.dice.below(ty.rank())).cast(ty.dtype)
            }
            7 => {
                let order = self.dice.permutation(ty.rank());
                let shape = order.iter().map(|&axis| ty.shape[axis]).collect();
                self.input(Type { dtype: ty.dtype, shape }).transpose(&gradloom_ir::inverse(&order))
            }
            _ => self.input(narrow),
        };
        leaf.broadcast(&ty.shape)
    }

    /// A value with an axis, and one of its axes.
    pub fn along(&self, accepts: impl Fn(DType) -> bool) -> (Expr<'b>, usize) {
        let x = self.value(1, accepts);
        (x, if self.dice.one_in(2) { x.rank() - 1 } else { self.dice.below(x.rank()) })
    }
}
