//! Finding the sums in which a driver would cancel a term.
//!
//! Drivers simplify floats as if they were real numbers: `x - x` becomes 0, and `(x + y) - y`
//! becomes `x`. That loses a NaN or an infinity in the term that cancels, and with it the sign that
//! something is wrong.

use super::{Expr, Id, Operator, Val};
use rustc_hash::FxHashMap;

/// How many operations deep a sum is taken apart. A driver's rules look at two or three.
const DEPTH: usize = 4;

impl<'s> Val<'s> {
    /// Whether some value has the coefficient zero in `self + factor * other`, once both are
    /// multiplied out.
    pub fn cancels(self, factor: f32, other: Val<'s>) -> bool {
        let mut own = FxHashMap::default();
        let mut others = FxHashMap::default();
        self.add_terms(1.0, DEPTH, &mut own);
        other.add_terms(factor, DEPTH, &mut others);
        own.iter().any(|(id, &coefficient)| others.get(id) == Some(&-coefficient))
    }

    /// Adds to `terms` this value and those that it is a sum of, each with its coefficient in
    /// `factor * self`.
    fn add_terms(self, factor: f32, depth: usize, terms: &mut FxHashMap<Id, f32>) {
        if self.bits().is_some() {
            return;
        }
        *terms.entry(self.id).or_default() += factor;
        let Expr::Apply(operator, args) = self.shader.expr(self.id) else { return };
        let Some(depth) = depth.checked_sub(1) else { return };
        let operand = |position: usize| self.shader.val(args[position]);
        let literal = |position: usize| operand(position).bits().map(f32::from_bits);
        let coefficients = match operator {
            Operator::Infix("+") => [Some(1.0), Some(1.0)],
            Operator::Infix("-") => [Some(1.0), Some(-1.0)],
            Operator::Infix("*") => [literal(1), literal(0)],
            Operator::Prefix("-") => [Some(-1.0), None],
            _ => return,
        };
        for (position, coefficient) in coefficients.into_iter().enumerate() {
            if let Some(coefficient) = coefficient {
                operand(position).add_terms(factor * coefficient, depth, terms);
            }
        }
    }
}
