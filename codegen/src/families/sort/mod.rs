//! Stable sorts of positions, whole or only as far as a slice of them reaches.
//!
//! | Lines | Method |
//! |---|---|
//! | long, of which few positions are wanted | `select` |
//! | short | `network` |
//! | longer | `radix` |
//!
//! All three sort *items*: unsigned words, which compare as the digits of a number do. An item's
//! last word is the element's position, so no two are equal, and any order of comparisons gives the
//! stable result.

mod network;
mod pass;
mod radix;
mod select;

pub(super) use radix::{Pairs, Radix, Unsorted};

use crate::evaluate::{Evaluator, join};
use crate::shader::{Index, Kind, Place, U32, Val};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::{DType, Id, Op, Type};
use network::Network;
use select::Selection;

/// The longest line that is sorted whole by a network, which fits every device. Its work for each
/// item grows with the square of the logarithm, and beyond this a radix sort does less.
const LONGEST_NETWORK: usize = 1024;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let (_, node) = work.anchor()?;
    let Op::ArgSort { axis, descending } = node.op else {
        return Err(Refusal::Unsupported("the region has no sort".into()));
    };
    let x = node.args[0];
    let result = &work.graph[work.graph.outputs[0].value].ty;
    let sort = Sort { x, ty: &work.graph[x].ty, result, axis, descending };
    if let Some(selection) = Selection::of(work, &sort) {
        selection.lower(work)
    } else if sort.length() <= LONGEST_NETWORK {
        sort.network(sort.length()).sort(
            work,
            &|values, line, at| sort.item(values, line, at),
            &|values, line, rank, position| sort.store(values, line, rank, position),
        )
    } else {
        sort.by_radix(work)
    }
}

/// The sort of a region. Its lines are the positions along all other axes.
struct Sort<'a> {
    x: Id,
    ty: &'a Type,
    /// It has the first positions of each line, which may be all.
    result: &'a Type,
    axis: usize,
    descending: bool,
}

/// The words of a key, the most significant first, and then the position.
#[derive(Clone)]
struct Item<'s>(Vec<Val<'s>>);

impl Sort<'_> {
    fn length(&self) -> usize {
        self.ty.shape[self.axis]
    }

    fn lines(&self) -> usize {
        self.ty.elements() / self.length()
    }

    /// How many positions of each line are wanted.
    fn wanted(&self) -> usize {
        self.result.shape[self.axis]
    }

    /// The words in an item.
    fn words(&self) -> usize {
        if self.ty.dtype == DType::I64 { 3 } else { 2 }
    }

    /// The low bits of a key's word that can be set.
    fn key_bits(&self) -> usize {
        match self.ty.dtype {
            DType::Bool => 1,
            DType::I8 | DType::U8 => 8,
            DType::BF16 => 16,
            // It is widened, so it has f32's sign and exponent, and ten bits after them.
            DType::F16 => 19,
            _ => 32,
        }
    }

    /// The network that finds the wanted ones among `length` items of each line.
    fn network(&self, length: usize) -> Network {
        Network { lines: self.lines(), length, wanted: self.wanted(), words: self.words() }
    }

    /// Where a place of a line lies in a tensor of `ty`.
    fn offset<'s>(&self, ty: &Type, line: Index<'s>, at: Index<'s>) -> Index<'s> {
        let [.., inner] = ty.around(self.axis);
        join([line / inner, at, line % inner], ty, self.axis)
    }

    fn item<'s>(&self, values: &Evaluator<'s>, line: Index<'s>, at: Index<'s>) -> Item<'s> {
        let shader = values.shader;
        let bits = self.key_bits() as u32;
        let x = values.widened(self.x, self.offset(self.ty, line, at));
        let from_least = |signed: Val<'s>| signed.bitcast(Kind::U32) + shader.word(1 << (bits - 1));
        let ascending = match self.ty.dtype {
            DType::I64 => vec![from_least(x.lane(1)), x.lane(0)],
            DType::I32 | DType::I8 => vec![from_least(x)],
            dtype if dtype.is_float() => {
                let key = if shader.is_exact { "exact_sort_key" } else { "sort_key" };
                vec![shader.library(key, U32, &[x]) >> shader.word(32 - bits)]
            }
            _ => vec![x],
        };
        let greatest = shader.word(u32::MAX >> (32 - bits));
        let directed = |word| if self.descending { greatest - word } else { word };
        let key = ascending.into_iter().map(|word| directed(word).hint("key"));
        Item(key.chain([at.val()]).collect())
    }

    /// Stores the position that has some rank in its line, if that rank is wanted.
    fn store<'s>(
        &self,
        values: &Evaluator<'s>,
        line: Index<'s>,
        rank: Place<'s>,
        position: Val<'s>,
    ) {
        let wanted = rank.at.clamped(self.wanted());
        let at = self.offset(self.result, line, wanted.at);
        let place = Place { at, inside: rank.inside & wanted.inside };
        values.store(Slot::Output(0), DType::I32, &[place], &[position.bitcast(Kind::I32)]);
    }

    /// Sorts by each word of the keys in turn, from the least significant.
    fn by_radix(&self, work: &Work<'_>) -> Result<(), Refusal> {
        let bits = self.key_bits();
        let length = work.inner_length("keys", [self.length()]);
        let mut radix = Radix::new(work, self.lines(), length)?;
        let low_words = Unsorted {
            bits,
            key: &|values, line, at| self.item(values, line, at).0[1],
            payload: &|_, _, at| at.val(),
        };
        let has_two_words = self.ty.dtype == DType::I64;
        let by_low_word = has_two_words.then(|| radix.sort(low_words)).transpose()?;

        let position: pass::Source<'_> = &|values, line, at| match by_low_word {
            Some(pairs) => pairs.payload(values, line, at),
            None => at.val(),
        };
        let key: pass::Source<'_> = &|values, line, at| {
            let position = position(values, line, at).assume_below(self.length());
            self.item(values, line, position).0[0]
        };
        radix.sort_into(Unsorted { bits, key, payload: position }, &|values, line, rank, pair| {
            self.store(values, line, rank, pair.payload)
        })
    }
}

impl<'s> Item<'s> {
    fn position(&self) -> Val<'s> {
        self.0[self.0.len() - 1]
    }

    /// Whether it sorts before `other`.
    fn precedes(&self, other: &Item<'s>) -> Val<'s> {
        let by_position = self.position().compare("<", other.position());
        let key_words = self.0.iter().zip(&other.0).rev().skip(1);
        let is_before = key_words.fold(by_position, |wins_tie, (&own, &others)| {
            own.compare("<", others) | (own.compare("==", others) & wins_tie)
        });
        is_before.hint("is_before")
    }

    /// This item where `condition` holds, and otherwise `other`.
    fn or_else(&self, condition: Val<'s>, other: &Item<'s>) -> Item<'s> {
        let words = self.0.iter().zip(&other.0);
        Item(words.map(|(&own, &others)| condition.select(own, others)).collect())
    }

    /// This item where `is_real`, and otherwise one that sorts after all that are.
    fn or_padding(&self, is_real: Val<'s>) -> Item<'s> {
        self.or_else(is_real, &Item(vec![is_real.shader.word(u32::MAX); self.0.len()]))
    }
}
