//! Lengths that may vary among the shapes which [share](crate::sharing) a shader.
//!
//! Arithmetic on positions simplifies by what it knows of a fixed length: an edge that tiles meet
//! exactly has no guard, and a loop of one trip is no loop. A length that varies hides its value
//! from all that, so the shader has one structure for every value.

use super::index::{Affine, Division, Factored};
use super::{Expr, Index, Place, Shader, U32};
use std::ops;

/// Shorter lengths share the size class of this one, as a tile is rarely smaller.
const SMALLEST_CLASS: usize = 16;
/// Above this, a size class ends halfway between two powers of two as well. Below it, kernels take
/// little longer than their dispatch, so a tiling for twice the length costs little.
const LARGEST_WIDE_CLASS: usize = 64;

/// The greatest length in the size class of `length`.
pub fn size_class(length: usize) -> usize {
    let power = length.next_power_of_two().max(SMALLEST_CLASS);
    let halfway = power / 4 * 3;
    if power > LARGEST_WIDE_CLASS && length <= halfway { halfway } else { power }
}

/// How many elements, tiles or trips there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Length {
    value: usize,
    variation: Option<Variation>,
}

/// What tells one varying length from another. Their values do not, as those may be equal by chance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variation {
    name: &'static str,
    /// How many of the named things count as one.
    unit: usize,
    /// The value that stands for its size class.
    nominal: usize,
    /// A guard keeps so many neighbours together. It divides the value.
    alignment: usize,
}

impl From<usize> for Length {
    fn from(value: usize) -> Length {
        Length { value, variation: None }
    }
}

impl Length {
    /// A length that varies, if it is one that a shader could take as data.
    pub fn varying(name: &'static str, value: usize) -> Length {
        let variation = (2..=i32::MAX as usize).contains(&value).then(|| Variation {
            name,
            unit: 1,
            nominal: size_class(value),
            alignment: 1,
        });
        Length { value, variation }
    }

    pub fn get(self) -> usize {
        self.value
    }

    pub fn varies(self) -> bool {
        self.variation.is_some()
    }

    /// The length to choose a tiling for: the greatest of its size class, or its own if it is fixed.
    pub fn nominal(self) -> usize {
        self.variation.map_or(self.value, |variation| variation.nominal)
    }

    /// The same length, in a size class of at least `least` if it varies.
    pub fn in_class_from(self, least: usize) -> Length {
        self.with(|own| Variation { nominal: own.nominal.max(least), ..own })
    }

    /// The same length, whose guards keep quads whole if four divides it. That makes two structures,
    /// and is for an axis along which loads are vectors.
    pub fn in_quads(self) -> Length {
        let alignment = if self.value.is_multiple_of(4) { 4 } else { 1 };
        self.with(|own| Variation { alignment, ..own })
    }

    /// How many pieces of `size` cover it.
    pub fn div_ceil(self, size: usize) -> Length {
        let pieces = |own: Variation| Variation {
            unit: own.unit * size,
            nominal: own.nominal.div_ceil(size),
            alignment: 1,
            ..own
        };
        Length { value: self.value.div_ceil(size), ..self.with(pieces) }
    }

    /// `factor` times as many.
    pub fn times(self, factor: usize) -> Length {
        let all = |own: Variation| Variation { nominal: own.nominal * factor, ..own };
        Length { value: self.value * factor, ..self.with(all) }
    }

    /// The same, but fixed if it is one throughout its size class. A loop over it is then no loop.
    pub fn unless_single(self) -> Length {
        if self.nominal() == 1 { self.value.into() } else { self }
    }

    /// A bound for a position below it. One that varies leaves room for two, as a position that can
    /// only be zero would vanish from the shader.
    pub fn bound(self) -> usize {
        if self.varies() { self.value.max(2) } else { self.value }
    }

    pub(super) fn name(self) -> &'static str {
        match self.variation {
            Some(Variation { name, unit: 1, .. }) => name,
            _ => "count",
        }
    }

    fn with(self, change: impl FnOnce(Variation) -> Variation) -> Length {
        Length { variation: self.variation.map(change), ..self }
    }
}

impl Shader {
    /// A length as a number in the shader.
    pub fn length(&self, length: Length) -> Index<'_> {
        match length.varies() {
            true => self.intern(Expr::Length(length), U32).assume_below(length.bound() + 1),
            false => self.index(length.value),
        }
    }
}

impl<'s> Index<'s> {
    /// The position if it is below `length`, and otherwise some position that is.
    pub fn clamped(self, length: impl Into<Length>) -> Place<'s> {
        let length = length.into();
        let Some(Variation { alignment, .. }) = length.variation else {
            return self.within(0, length.value);
        };
        let shader = self.shader();
        let Factored { unit, high, low } = self.factored(alignment);
        let units = length.div_ceil(unit);
        let count = shader.length(units).val();
        let last = (count - shader.word(1)).hint("last");
        let nearest = high.val().builtin("min", &[last]).assume_below(units.bound());
        let inside = high.val().compare("<", count).hint("inside");
        Place { inside, at: nearest * unit + low }
    }

    /// [`Index::within`] for a length that may vary.
    pub fn among(self, start: usize, length: Length) -> Place<'s> {
        let fixed = self.within(start, length.value);
        // If it is known whether the position is there, a load is spared.
        if !length.varies() || fixed.inside.bits().is_some() {
            return fixed;
        }
        self.plus(Affine::constant(-(start as i64))).clamped(length)
    }

    /// The same position counted from the end of `length`, which it must be below.
    pub fn mirrored(self, length: Length) -> Index<'s> {
        if !length.varies() {
            return self.subtracted_from(length.value - 1);
        }
        let shader = self.shader();
        let last = (shader.length(length).val() - shader.word(1)).hint("last");
        (last - self.val()).assume_below(length.bound())
    }

    /// `length - self`, which must not be negative.
    pub fn short_of(self, length: Length) -> Index<'s> {
        if !length.varies() {
            return self.subtracted_from(length.value);
        }
        let whole = self.shader().length(length);
        (whole.val() - self.val()).assume_below(whole.bound())
    }

    fn divided_by(self, length: Length) -> Division<'s> {
        if !length.varies() {
            return self.divided(length.value);
        }
        let divisor = self.shader().length(length).val();
        let quotients = self.bound().div_ceil(length.value);
        Division {
            quotient: self.val().infix("/", divisor).assume_below(quotients),
            remainder: self.val().infix("%", divisor).assume_below(length.bound()),
        }
    }
}

impl<'s> ops::Div<Length> for Index<'s> {
    type Output = Index<'s>;

    fn div(self, length: Length) -> Index<'s> {
        self.divided_by(length).quotient
    }
}

impl<'s> ops::Mul<Length> for Index<'s> {
    type Output = Index<'s>;

    fn mul(self, length: Length) -> Index<'s> {
        if !length.varies() || self.constant() == Some(0) {
            return self * length.value;
        }
        let product = self.val() * self.shader().length(length).val();
        product.assume_below((self.bound() - 1) * length.bound() + 1)
    }
}

impl<'s> ops::Rem<Length> for Index<'s> {
    type Output = Index<'s>;

    fn rem(self, length: Length) -> Index<'s> {
        self.divided_by(length).remainder
    }
}
