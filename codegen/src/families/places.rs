//! The neighbouring elements that a thread takes at once, so that its loads and stores are vectors.

use crate::shader::{Index, Length, Place};

/// The vector width along an axis of `length`: four if quads stay aligned, and otherwise one.
pub fn width(length: usize) -> usize {
    if length.is_multiple_of(4) { 4 } else { 1 }
}

/// The `width` places from `unit * width` along an axis of `length`, which `width` divides.
pub fn lanes(unit: Index<'_>, width: usize, length: impl Into<Length>) -> Vec<Place<'_>> {
    let unit = unit.clamped(length.into().div_ceil(width));
    (0..width).map(|lane| Place { at: unit.at * width + lane, ..unit }).collect()
}

/// The four places from `number * 4` along an axis of any `length`.
pub fn quad(number: Index<'_>, length: impl Into<Length>) -> Vec<Place<'_>> {
    let length = length.into();
    match width(length.get()) {
        4 => lanes(number, 4, length),
        _ => (0..4).map(|lane| (number * 4 + lane).clamped(length)).collect(),
    }
}
