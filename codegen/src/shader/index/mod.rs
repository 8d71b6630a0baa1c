//! Positions, as affine sums with known ranges.
//!
//! Views compose by dividing and multiplying positions. Most of that cancels here, and what is
//! left shows which accesses are aligned.
//!
//! Shaders run without the driver's bounds checks. They are safe because a position reaches memory
//! only if its [`Index::bound`] shows it to be in range, or else as a clamped [`Place`].

mod affine;
#[cfg(test)]
mod tests;

pub(super) use affine::Affine;

use super::{Expr, Operator, Shader, Val};
use affine::{Interval, Split, Term};
use std::ops;

/// A position. It is never negative.
#[derive(Clone, Copy, PartialEq)]
pub struct Index<'s>(pub(super) Val<'s>);

/// A position that is in range, and whether it is the one that was asked for.
#[derive(Clone, Copy)]
pub struct Place<'s> {
    pub at: Index<'s>,
    pub inside: Val<'s>,
}

pub(super) struct Division<'s> {
    pub quotient: Index<'s>,
    pub remainder: Index<'s>,
}

/// The operands of a `/` or a `%`.
#[derive(Clone, Copy, PartialEq)]
struct Operands<'s> {
    dividend: Index<'s>,
    divisor: usize,
}

/// A position as `high * unit + low`, where `low < unit`.
pub(super) struct Factored<'s> {
    pub unit: usize,
    pub high: Index<'s>,
    pub low: Index<'s>,
}

impl<'s> Place<'s> {
    /// A position that is known to be in range.
    pub fn at(at: Index<'s>) -> Place<'s> {
        Place { at, inside: at.shader().truth(true) }
    }
}

impl Shader {
    pub fn index(&self, value: usize) -> Index<'_> {
        match u32::try_from(value) {
            Ok(word) => self.word(word).at_most(word.into()),
            Err(_) => self.affine(Affine::constant(value as i64)),
        }
    }
}

impl<'s> Val<'s> {
    /// A u32 as a position, on the caller's word that it is below `bound`. Nothing checks that.
    pub fn assume_below(self, bound: usize) -> Index<'s> {
        match self.bits() {
            Some(value) => self.shader.index(value as usize),
            None if bound <= 1 => self.shader.index(0),
            None => self.at_most(bound as i64 - 1),
        }
    }

    /// Any u32, as a position.
    pub fn any_position(self) -> Index<'s> {
        self.at_most(u32::MAX.into())
    }

    fn at_most(self, max: i64) -> Index<'s> {
        self.shader.update_facts(self.id, |facts| facts.max = facts.max.min(max));
        Index(self)
    }
}

impl<'s> Index<'s> {
    pub fn val(self) -> Val<'s> {
        self.0
    }

    pub fn shader(self) -> &'s Shader {
        self.0.shader
    }

    /// A number that is equal for equal positions.
    pub fn key(self) -> usize {
        self.0.id
    }

    /// One more than the greatest value.
    pub fn bound(self) -> usize {
        // In a browser, a `usize` cannot count every u32.
        usize::try_from(self.shader().facts(self.0.id).max as u64 + 1).unwrap_or(usize::MAX)
    }

    pub fn constant(self) -> Option<usize> {
        self.0.bits().map(|value| value as usize)
    }

    pub fn hint(self, name: &'static str) -> Index<'s> {
        Index(self.0.hint(name))
    }

    /// The same position, in a form that a driver takes for a new one. It then computes again what
    /// follows from it, and does not hold that in registers since an earlier use.
    pub fn afresh(self) -> Index<'s> {
        self.0.opaque().assume_below(self.bound())
    }

    /// See [`Val::likely`].
    pub fn likely(self) -> Index<'s> {
        Index(self.0.likely())
    }

    /// Whether `unit` is known to divide the position.
    pub fn is_multiple_of(self, unit: usize) -> bool {
        (self % unit).constant() == Some(0)
    }

    /// `last - self`, which must not be negative.
    pub fn subtracted_from(self, last: usize) -> Index<'s> {
        self.shader().affine(self.sum().scaled(-1)) + last
    }

    /// The position's place among the `length` from `start`. If it is not among them, some place
    /// there.
    pub fn within(self, start: usize, length: usize) -> Place<'s> {
        self.beyond(self.shader().index(start), length)
    }

    /// [`Index::within`], from a start that is not constant.
    pub fn beyond(self, start: Index<'s>, length: usize) -> Place<'s> {
        let shader = self.shader();
        let offset = self.plus(start.sum().scaled(-1));
        let Interval { least, greatest } = shader.interval(&offset.sum());
        if greatest < 0 || least >= length as i64 || length == 0 {
            return Place { inside: shader.truth(false), at: shader.index(0) };
        }
        if (least >= 0 || start.constant() == Some(0)) && greatest < length as i64 {
            return Place::at(offset);
        }
        // Only the high part is tested and clamped, so that the place keeps its alignment.
        let Factored { unit, high, low } = offset.factored(length);
        let count = length / unit;
        let nearest = high.0.builtin("min", &[shader.word(count as u32 - 1)]).assume_below(count);
        // A negative offset wraps to a large one, so one comparison tests both ends.
        let inside = high.0.compare("<", shader.word(count as u32)).hint("inside");
        Place { inside, at: nearest * unit + low }
    }

    /// The lesser of the position and `last`.
    pub fn at_most(self, last: usize) -> Index<'s> {
        if self.bound() <= last + 1 {
            return self;
        }
        self.0.builtin("min", &[self.shader().word(last as u32)]).assume_below(last + 1)
    }

    /// Whether the position is zero.
    pub fn is_zero(self) -> Val<'s> {
        self.clamped(1).inside
    }

    fn sum(self) -> Affine {
        self.shader().inspect(self.0.id, |expr| match expr {
            &Expr::Literal(value) => Affine::constant(value.into()),
            Expr::Affine(sum) => sum.clone(),
            _ => Affine { terms: [Term { atom: self.0.id, factor: 1 }][..].into(), constant: 0 },
        })
    }

    pub(super) fn plus(self, other: Affine) -> Index<'s> {
        if other == Affine::constant(0) {
            return self;
        }
        let mut sum = self.sum();
        sum.terms.extend_from_slice(&other.terms);
        sum.constant += other.constant;
        self.shader().affine(sum)
    }

    fn times(self, factor: usize) -> Index<'s> {
        if factor == 1 { self } else { self.shader().affine(self.sum().scaled(factor as i64)) }
    }

    /// Factors the position by a large unit that divides `length`. A unit of one always works.
    pub(super) fn factored(self, length: usize) -> Factored<'s> {
        let shader = self.shader();
        let sum = self.sum();
        let mut unit = length as i64;
        loop {
            let Split { high, low } = sum.split(unit);
            let Interval { least, greatest } = shader.interval(&low);
            match low.terms.iter().map(|term| term.factor.abs()).max() {
                Some(factor) if least < 0 || greatest >= unit => unit = gcd(unit, factor),
                _ => {
                    let high = shader.affine(high);
                    return Factored { unit: unit as usize, high, low: shader.affine(low) };
                }
            }
        }
    }

    /// Divides the position, and leaves to the shader only what does not cancel.
    ///
    /// A kernel asks for the same division many times, and those are most of the time of building it.
    pub(super) fn divided(self, divisor: usize) -> Division<'s> {
        let shader = self.shader();
        let key = (self.0.id, self.bound(), divisor);
        let known = shader.divisions.borrow().get(&key).copied();
        if let Some(ids) = known {
            let [quotient, remainder] = ids.map(|id| Index(shader.val(id)));
            return Division { quotient, remainder };
        }
        let division = self.divided_anew(divisor);
        let ids = [division.quotient.0.id, division.remainder.0.id];
        shader.divisions.borrow_mut().insert(key, ids);
        division
    }

    fn divided_anew(self, divisor: usize) -> Division<'s> {
        let shader = self.shader();
        if self.bound() <= divisor {
            return Division { quotient: shader.index(0), remainder: self };
        }
        // The low part goes straight into the remainder.
        let Factored { unit, high, low } = self.factored(divisor);
        let divisor = divisor / unit;

        // Multiples of the divisor go straight into the quotient, if neither part can be negative.
        let split = high.sum().split(divisor as i64);
        let is_separable =
            shader.interval(&split.low).least >= 0 && shader.interval(&split.high).least >= 0;
        if !is_separable && divisor == 1 {
            return Division { quotient: high, remainder: low };
        }
        let multiples = if is_separable { split.high } else { Affine::default() };
        let rest = if is_separable { shader.affine(split.low) } else { high };
        if rest.bound() <= divisor {
            return Division { quotient: shader.affine(multiples), remainder: rest * unit + low };
        }

        let quotient = rest.as_one_division(divisor).atom("/", rest.bound().div_ceil(divisor));
        let quotient = quotient.plus(multiples);
        let remainder = Operands { dividend: rest, divisor }.atom("%", divisor);
        Division { quotient, remainder: remainder * unit + low }
    }

    /// The operands of `self / divisor`, where `(x / a) / b` becomes `x / (a * b)`.
    fn as_one_division(self, divisor: usize) -> Operands<'s> {
        match self.operands("/") {
            Some(earlier) => Operands { divisor: earlier.divisor * divisor, ..earlier },
            None => Operands { dividend: self, divisor },
        }
    }

    /// The operands, if the position is the result of `operator` with a constant on the right.
    fn operands(self, operator: &'static str) -> Option<Operands<'s>> {
        let shader = self.shader();
        shader.inspect(self.0.id, |expr| match expr {
            Expr::Apply(Operator::Infix(found), args) if *found == operator => Some(Operands {
                dividend: Index(shader.val(args[0])),
                divisor: shader.val(args[1]).bits()? as usize,
            }),
            _ => None,
        })
    }
}

impl<'s> Operands<'s> {
    /// The result of `operator`, which is below `bound`, as the shader computes it.
    fn atom(self, operator: &'static str, bound: usize) -> Index<'s> {
        let divisor = self.dividend.shader().index(self.divisor);
        self.dividend.0.infix(operator, divisor.0).assume_below(bound)
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl<'s> ops::Add for Index<'s> {
    type Output = Index<'s>;

    fn add(self, other: Index<'s>) -> Index<'s> {
        self.plus(other.sum())
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident |$index:ident, $number:ident| $body:expr;)*) => {$(
        impl<'s> ops::$trait<usize> for Index<'s> {
            type Output = Index<'s>;

            fn $method(self, $number: usize) -> Index<'s> {
                let $index = self;
                $body
            }
        }
    )*};
}

operators! {
    Add add |index, number| index.plus(Affine::constant(number as i64));
    Mul mul |index, number| index.times(number);
    Div div |index, number| index.divided(number).quotient;
    Rem rem |index, number| index.divided(number).remainder;
}
