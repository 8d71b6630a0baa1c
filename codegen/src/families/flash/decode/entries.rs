//! What a pass reads: keys and values, or the partial results of the pass before.

use crate::evaluate::Evaluator;
use crate::families::flash::operand::{Element, Operand};
use crate::families::flash::problem::Problem;
use crate::families::flash::scores::{RowPair, score};
use crate::families::places::quad;
use crate::families::team::tree;
use crate::shader::{Index, Kind, Length, Place, Val, vectorised};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::DType;

/// The floats in a record before its sums: a [`Header`], padded to a quad.
const HEADER_FLOATS: usize = 4;

/// A scratch buffer of partial results, with a record for each block of each query.
#[derive(Clone, Copy)]
pub struct Partials {
    slot: Slot,
    pub per_query: Length,
    /// A header, and then the block's weighted sums of values, in whole quads.
    record_floats: usize,
}

/// A block's softmax statistics.
#[derive(Clone, Copy)]
pub struct Header<'s> {
    pub max: Val<'s>,
    /// The sum of `exp(score - max)`.
    pub sum: Val<'s>,
    /// How many of the entries are visible, as a float.
    pub visible: Val<'s>,
}

impl Partials {
    pub fn new(work: &Work<'_>, problem: &Problem, per_query: Length) -> Result<Partials, Refusal> {
        let records = problem.batch.get() * problem.resident_rows().get() * per_query.get();
        let record_floats = HEADER_FLOATS + problem.value_width.next_multiple_of(4);
        let slot = work.scratch(DType::F32, records * record_floats)?;
        Ok(Partials { slot, per_query, record_floats })
    }

    /// Stores a record's header, in the threads where `is_writer` holds.
    pub fn store_header<'s>(
        self,
        values: &Evaluator<'s>,
        record: Index<'s>,
        is_writer: Val<'s>,
        header: Header<'s>,
    ) {
        let start = Place { at: record * self.record_floats, inside: is_writer };
        let padding = values.shader.float(0.0);
        self.store_quad(values, start, &[header.max, header.sum, header.visible, padding]);
    }

    /// Stores one quad of a record's sums, if that `quad` is in range.
    pub fn store_sums<'s>(
        self,
        values: &Evaluator<'s>,
        record: Index<'s>,
        quad: Place<'s>,
        sums: &[Val<'s>],
    ) {
        let at = record * self.record_floats + quad.at * 4 + HEADER_FLOATS;
        self.store_quad(values, Place { at, inside: quad.inside }, sums);
    }

    fn store_quad<'s>(self, values: &Evaluator<'s>, start: Place<'s>, floats: &[Val<'s>]) {
        let places = [0, 1, 2, 3].map(|lane| Place { at: start.at + lane, inside: start.inside });
        values.store(self.slot, DType::F32, &places, floats);
    }

    fn load_header<'s>(self, values: &Evaluator<'s>, record: Index<'s>) -> Header<'s> {
        let load = |float| values.load(self.slot, DType::F32, record * self.record_floats + float);
        Header { max: load(0), sum: load(1), visible: load(2) }
    }

    fn load_sum<'s>(
        self,
        values: &Evaluator<'s>,
        record: Index<'s>,
        feature: Index<'s>,
    ) -> Val<'s> {
        values.load(self.slot, DType::F32, record * self.record_floats + feature + HEADER_FLOATS)
    }
}

/// What one entry brings to the softmax.
pub struct Entry<'s> {
    /// A key's score, or a partial result's maximum.
    pub score: Val<'s>,
    /// What `exp(score)` counts for in the softmax's sum: one, or a partial result's own sum.
    pub multiplicity: Val<'s>,
    pub is_visible: Val<'s>,
}

/// The entries of one query.
#[derive(Clone, Copy)]
pub struct Entries<'a, 's> {
    pub values: &'a Evaluator<'s>,
    pub problem: &'a Problem,
    /// The query's number among those of the whole batch.
    pub query: Index<'s>,
    /// Where the pass before left the entries. Without this, they are the keys.
    pub partials: Option<Partials>,
}

impl<'s> Entries<'_, 's> {
    pub fn batch(self) -> Index<'s> {
        (self.query / self.problem.resident_rows()).hint("batch")
    }

    /// The query's row within its batch.
    pub fn query_row(self) -> Index<'s> {
        (self.query % self.problem.resident_rows()).hint("query_row")
    }

    /// The part of the dot of the query and a key that lies in some quads of features. It is zero
    /// for a partial result, which has its score already.
    pub fn partial_dot(self, key: Index<'s>, feature_quads: &[Index<'s>]) -> Val<'s> {
        let zero = self.values.shader.float(0.0);
        let width = self.problem.key_width;
        if self.partials.is_some() || width == 0 {
            return zero;
        }
        let batch = self.batch();
        let query_row = self.query_row();
        let load = |operand: Operand, row, column| {
            operand.load_clamped(self.values, Element { batch, row, column })
        };
        let mut terms = Vec::new();
        for &number in feature_quads {
            let mut products = Vec::new();
            for feature in quad(number, width) {
                let of_query = load(self.problem.scores.resident, query_row, feature.at);
                let of_key = load(self.problem.scores.streamed, key, feature.at);
                products.push(feature.inside.select(of_query * of_key, zero).hint("terms"));
            }
            terms.extend(vectorised(&products));
        }
        tree(&terms, &|a, b| a + b).hint("partial_dot")
    }

    /// The entry at `place`. If it is a key, `dot` is its whole dot with the query.
    pub fn entry(self, place: Place<'s>, dot: Val<'s>) -> Entry<'s> {
        if let Some(partials) = self.partials {
            let header = partials.load_header(self.values, self.record(partials, place.at));
            let is_visible =
                (place.inside & !header.visible.bitcast(Kind::U32).is(0)).hint("visible");
            return Entry { score: header.max, multiplicity: header.sum, is_visible };
        }
        let pair = RowPair { batch: self.batch(), resident: self.query_row(), streamed: place.at };
        let score = score(self.values, self.problem, pair, dot);
        Entry {
            score: score.value,
            multiplicity: self.values.shader.float(1.0),
            is_visible: (score.is_visible & place.inside).hint("visible"),
        }
    }

    /// Four features of a key's value, or of a partial result's sums.
    pub fn value_quad(self, entry: Index<'s>, feature_quad: Index<'s>) -> Vec<Val<'s>> {
        let load = |feature: Place<'s>| match self.partials {
            Some(partials) => {
                partials.load_sum(self.values, self.record(partials, entry), feature.at)
            }
            None => {
                let summed = self.problem.summed.expect("attention has values");
                let element = Element { batch: self.batch(), row: entry, column: feature.at };
                summed.load_clamped(self.values, element)
            }
        };
        quad(feature_quad, self.problem.value_width).into_iter().map(load).collect()
    }

    /// The number of one of the query's partial results.
    pub fn record(self, partials: Partials, entry: Index<'s>) -> Index<'s> {
        self.query * partials.per_query + entry
    }
}
