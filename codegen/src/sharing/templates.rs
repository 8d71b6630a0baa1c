//! Deciding which numbers of a shader are data, by anti-unification (Plotkin, 1970).
//!
//! A template is a pattern's text with a filling. It *covers* a shader that has the same text, and
//! the same number in each hole that is a literal. A shader that none covers widens the nearest
//! template: the holes in which the two differ become data. So the numbers that never change, such
//! as a tile's size, stay literals for the driver to unroll and fold.

use super::pattern::{Filling, Pattern};
use crate::Kernel;
use rustc_hash::FxHashMap;

/// The templates of one function's shapes, by their text.
///
/// None is ever changed or dropped, and a shader takes the oldest that covers it. So a shape that is
/// planned again gets the source that it had before.
#[derive(Debug, Default)]
pub struct Templates(FxHashMap<String, Vec<Filling>>);

impl Templates {
    /// Gives each of one plan's distinct `kernels` the source of a template, with its own sizes.
    pub fn share<'k>(&mut self, kernels: impl IntoIterator<Item = &'k mut Kernel>) {
        // Two layers of one plan differ in lengths that are fixed, so neither widens the other's.
        let mut taken: FxHashMap<String, Vec<usize>> = FxHashMap::default();
        for kernel in kernels {
            let Some(pattern) = kernel.pattern.take() else { continue };
            let fillings = self.0.entry(pattern.text.clone()).or_default();
            let taken = taken.entry(pattern.text.clone()).or_default();
            let covering = fillings.iter().position(|own| differences(own, &pattern) == 0);
            let chosen = covering.unwrap_or_else(|| {
                let is_free = |own: &&Filling| !taken.iter().any(|&at| covers(&fillings[at], own));
                let free = fillings.iter().rev().filter(is_free);
                let nearest = free.min_by_key(|own| differences(own, &pattern));
                let new = nearest.map_or_else(|| pattern.expected(), |own| widened(own, &pattern));
                fillings.push(new);
                fillings.len() - 1
            });
            taken.push(chosen);
            (kernel.wgsl, kernel.sizes) = pattern.fill(&fillings[chosen]);
        }
    }
}

/// How many literals of `filling` are not the pattern's numbers.
fn differences(filling: &Filling, pattern: &Pattern) -> usize {
    let pairs = filling.iter().zip(&pattern.holes);
    pairs.filter(|(own, hole)| own.is_some_and(|bits| bits != hole.bits)).count()
}

/// Whether `wide` serves all that `narrow` does.
fn covers(wide: &Filling, narrow: &Filling) -> bool {
    wide.iter().zip(narrow).all(|(own, other)| own.is_none() || own == other)
}

/// The least that covers both `filling` and the pattern's numbers.
fn widened(filling: &Filling, pattern: &Pattern) -> Filling {
    let pairs = filling.iter().zip(&pattern.holes);
    pairs.map(|(own, hole)| own.filter(|&bits| bits == hole.bits)).collect()
}
