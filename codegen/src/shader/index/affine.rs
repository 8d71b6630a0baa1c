//! Affine sums of atoms, and their canonical form.
//!
//! An atom is an expression with a known greatest value: a thread's number, a loop's counter, a
//! loaded index, or a quotient or remainder that did not cancel.

use super::Index;
use crate::shader::{Expr, Id, Shader, U32};
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub atom: Id,
    pub factor: i64,
}

/// `constant` plus each atom times its factor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    pub terms: SmallVec<[Term; 4]>,
    pub constant: i64,
}

/// The parts of `high * unit + low`.
pub struct Split {
    pub high: Affine,
    pub low: Affine,
}

/// The values that a sum can take. Both ends are included.
#[derive(Clone, Copy)]
pub struct Interval {
    pub least: i64,
    pub greatest: i64,
}

impl Affine {
    pub fn constant(constant: i64) -> Affine {
        Affine { terms: SmallVec::new(), constant }
    }

    pub(super) fn scaled(&self, by: i64) -> Affine {
        let mut terms = SmallVec::from_slice(&self.terms);
        terms.iter_mut().for_each(|term: &mut Term| term.factor *= by);
        Affine { terms, constant: self.constant * by }
    }

    /// Puts the terms that `unit` divides into the high part, and the others into the low part.
    pub(super) fn split(&self, unit: i64) -> Split {
        let mut high = Affine::constant(self.constant.div_euclid(unit));
        let mut low = Affine::constant(self.constant.rem_euclid(unit));
        for &term in &self.terms {
            if term.factor % unit == 0 {
                high.terms.push(Term { factor: term.factor / unit, ..term });
            } else {
                low.terms.push(term);
            }
        }
        Split { high, low }
    }
}

impl Shader {
    /// Interval arithmetic: each atom lies between zero and its greatest value.
    pub(super) fn interval(&self, sum: &Affine) -> Interval {
        let mut interval = Interval { least: sum.constant, greatest: sum.constant };
        for term in &sum.terms {
            let reach = term.factor.saturating_mul(self.facts(term.atom).max);
            interval.least = interval.least.saturating_add(reach.min(0));
            interval.greatest = interval.greatest.saturating_add(reach.max(0));
        }
        interval
    }

    /// The position that a sum gives. Sums with the same terms give the same expression.
    pub(super) fn affine(&self, mut sum: Affine) -> Index<'_> {
        sum.terms.sort_unstable();
        sum.terms.dedup_by(|next, first| {
            let is_same_atom = next.atom == first.atom;
            if is_same_atom {
                first.factor += next.factor;
            }
            is_same_atom
        });
        sum.terms.retain(|term| term.factor != 0 && self.facts(term.atom).max > 0);
        if let Some(rejoined) = sum.terms.iter().find_map(|&term| self.rejoin(&sum, term)) {
            return self.affine(rejoined);
        }
        let greatest = self.interval(&sum).greatest;
        let expr = match (&sum.terms[..], u32::try_from(sum.constant)) {
            (&[Term { atom, factor: 1 }], Ok(0)) => return Index(self.val(atom)),
            ([], Ok(constant)) => Expr::Literal(constant),
            _ => Expr::Affine(sum),
        };
        self.intern(expr, U32).at_most(greatest)
    }

    /// Replaces `x / d * d + x % d` by `x`, if `remainder` is such a term of the sum.
    fn rejoin(&self, sum: &Affine, remainder: Term) -> Option<Affine> {
        let operands = Index(self.val(remainder.atom)).operands("%")?;
        let wanted = operands.dividend.as_one_division(operands.divisor);
        let quotient = *sum.terms.iter().find(|term| {
            term.factor == remainder.factor * operands.divisor as i64
                && Index(self.val(term.atom)).operands("/") == Some(wanted)
        })?;
        let whole = operands.dividend.sum().scaled(remainder.factor);
        let others = sum.terms.iter().filter(|&&term| term != quotient && term != remainder);
        Some(Affine {
            terms: others.copied().chain(whole.terms).collect(),
            constant: sum.constant + whole.constant,
        })
    }
}
