//! Seeded choices.

use gradloom::{DType, Tensor};
use gradloom_ir::{Array, Axes, Scalar, Type};
use std::cell::Cell;

pub struct Dice {
    throws: Vec<i32>,
    used: Cell<usize>,
    /// What [`Dice::stretched`] adds.
    stretch: usize,
}

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice {
            throws: Tensor::integers([4093], 0..i32::MAX, seed).unwrap().to_vec().unwrap(),
            used: Cell::new(0),
            stretch: 0,
        }
    }

    /// Dice that throw from the start what these do, but whose long axes are longer by `stretch`.
    pub fn again(&self, stretch: usize) -> Dice {
        Dice { throws: self.throws.clone(), used: Cell::new(0), stretch }
    }

    /// An axis's length, which is stretched if it is over four.
    pub fn stretched(&self, length: usize) -> usize {
        if length > 4 { length + self.stretch } else { length }
    }

    pub fn below(&self, count: usize) -> usize {
        self.throws[self.used.replace(self.used.get() + 1) % self.throws.len()] as usize % count
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn permutation(&self, length: usize) -> Axes {
        let mut order: Axes = (0..length).collect();
        (1..length).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }

    /// Normal floats, or small integers that serve as indices in and out of range.
    pub fn array(&self, ty: &Type) -> Array {
        let seed = self.below(1 << 30) as u64;
        let tensor = match ty.dtype {
            DType::Bool => Tensor::integers(&ty.shape, 0..2, seed),
            dtype if dtype.is_integer() => Tensor::integers(&ty.shape, -4..9, seed),
            _ => Tensor::normal(&ty.shape, 1.0, seed),
        };
        crate::rewriting::array(&tensor.unwrap()).cast(ty.dtype)
    }

    /// The same, with some elements at the edges of their dtype.
    pub fn hard_array(&self, ty: &Type) -> Array {
        let edges = [0.0, -0.0, 1.0, -1.0, 1e-12, 1e6, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        let harden = |value| {
            if self.one_in(16) { Scalar::float(ty.dtype, self.pick(&edges)) } else { value }
        };
        Array::from_scalars(ty.clone(), self.array(ty).scalars().map(harden))
    }
}
