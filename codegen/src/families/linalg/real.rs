//! Arithmetic on f32s that reads the same in an exact shader and in any other.

use crate::Slot;
use crate::evaluate::{Evaluator, binary, compare, constant, multiply_add, unary};
use crate::shader::{Place, Shader, Val, Var};
use gradloom_ir::{Binary, Compare, DType::F32, Scalar, Unary};

#[derive(Clone, Copy)]
pub struct Real<'s>(pub Val<'s>);

impl<'s> Real<'s> {
    pub fn of(shader: &'s Shader, value: f32) -> Real<'s> {
        Real(constant(shader, Scalar::float(F32, value.into())))
    }

    /// `self * factor + addend`.
    pub fn fma(self, factor: Real<'s>, addend: Real<'s>) -> Real<'s> {
        Real(match self.0.shader.is_exact {
            true => multiply_add(F32, self.0, factor.0, addend.0),
            false => self.0.fma(factor.0, addend.0),
        })
    }

    pub fn sqrt(self) -> Real<'s> {
        Real(unary(Unary::Sqrt, F32, self.0))
    }

    pub fn is_below(self, other: Real<'s>) -> Val<'s> {
        compare(Compare::Lt, F32, self.0, other.0)
    }

    /// `other` where `condition` holds, and otherwise this.
    pub fn unless(self, condition: Val<'s>, other: Real<'s>) -> Real<'s> {
        Real(condition.select(other.0, self.0))
    }

    /// Computes it here, under a name.
    pub fn named(self, stem: &'static str) -> Real<'s> {
        Real(self.0.shader.define(stem, self.0))
    }

    /// Stores it in the region's one output.
    pub fn output(self, values: &Evaluator<'s>, place: Place<'s>) {
        let is_exact = values.shader.is_exact;
        let value = if is_exact { self.0.library("exact_canonical", &[]) } else { self.0 };
        values.store(Slot::Output(0), F32, &[place], &[value]);
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'s> std::ops::$operator for Real<'s> {
            type Output = Real<'s>;

            fn $method(self, other: Real<'s>) -> Real<'s> {
                Real(binary(Binary::$operator, F32, self.0, other.0))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<'s> std::ops::Neg for Real<'s> {
    type Output = Real<'s>;

    fn neg(self) -> Real<'s> {
        Real(unary(Unary::Neg, F32, self.0))
    }
}

/// A row or a column in registers, which gives up its first element at each step of an elimination.
///
/// Registers cannot be indexed by a loop's counter, and the steps written out would be too long to
/// compile. So the others move up. That doubles the arithmetic, as the last ones go on being updated.
pub struct Queue<'s>(Vec<Var<'s>>);

impl<'s> Queue<'s> {
    pub fn new(shader: &'s Shader, elements: impl Iterator<Item = Val<'s>>) -> Queue<'s> {
        Queue(elements.map(|x| shader.var("rest", x)).collect())
    }

    pub fn first(&self) -> Real<'s> {
        Real(self.0[0].get())
    }

    /// Drops the first element, and subtracts `factor * other(place)` from the one at each later place.
    pub fn eliminate(&self, factor: Real<'s>, other: impl Fn(usize) -> Real<'s>) {
        let shader = factor.0.shader;
        let negated = (-factor).named("factor");
        let updated = |place: usize| negated.fma(other(place), Real(self.0[place].get())).0;
        let updated = Vec::from_iter((1..self.0.len()).map(updated));
        let kept =
            Vec::from_iter(updated.chunks(4).flat_map(|quad| shader.keep_lanes("next", quad)));
        self.0.iter().zip(kept).for_each(|(register, value)| register.set(value));
    }
}
