//! What a language model keeps of a sequence between passes: each attention layer's keys and values
//! (the KV cache), and each recurrent layer's state.

use crate::DType::{self, F16, F32};
use crate::backend::arrays::zeros;
use crate::sync::lock;
use crate::{Combine, Numerics, Parameter, Tensor, Tracer, Value};
use gradloom_ir::Type;
use gradloom_passes::rewrite::ROUNDED_ERROR;
use indexmap::IndexMap;
use std::sync::{Arc, Mutex};

/// The most tokens that one pass adds to a cache, with their padding.
pub(super) const LONGEST_PIECE: usize = 512;
/// A ring of keys is a multiple of this long, so that attention's blocks divide it.
const RING_STEP: usize = 128;

/// The states of some sequences, each of which has a position along their first axis. A layer's is
/// made when it is first traced. Clones share them.
#[derive(Clone, Debug)]
pub(super) struct Cache {
    /// What the names of its parameters start with.
    name: &'static str,
    /// The most tokens of a sequence.
    pub capacity: usize,
    /// That of keys and values.
    pub dtype: DType,
    states: Arc<Mutex<IndexMap<String, State>>>,
}

#[derive(Debug)]
struct State {
    parameter: Parameter,
    kind: Kind,
}

/// What a state keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// The keys and values of every token.
    Keys,
    /// Those of the latest tokens.
    Ring,
    /// What a recurrent layer has made of all tokens.
    Summary,
}

impl Cache {
    pub fn new(name: &'static str, capacity: usize, numerics: Numerics) -> Cache {
        let dtype = if numerics.admits(ROUNDED_ERROR) { F16 } else { F32 };
        Cache { name, capacity, dtype, states: Arc::default() }
    }

    /// Whether both are handles to one cache.
    pub fn is(&self, other: &Cache) -> bool {
        Arc::ptr_eq(&self.states, &other.states)
    }

    pub fn holds(&self, parameter: &Parameter) -> bool {
        lock(&self.states).values().any(|state| state.parameter.is(parameter))
    }

    /// Whether a sequence can go on from any of its earlier lengths.
    pub fn can_rewind(&self) -> bool {
        lock(&self.states).values().all(|state| state.kind == Kind::Keys)
    }

    /// Traces a copy of the one sequence in `source` to the position in the `[1]` value `lane`. The
    /// same model has made the states of both.
    pub fn adopt(&self, source: &Cache, lane: Value<'_>) {
        let t = lane.tracer();
        for (own, other) in lock(&self.states).values().zip(lock(&source.states).values()) {
            let all = t.parameter(&own.parameter);
            t.update(&own.parameter, all.put(0, lane, &other.parameter, Combine::Replace));
        }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.states).values().map(|state| state.parameter.ty.bytes()).sum()
    }

    /// The slots of a ring that serves a sliding `window`, if they are fewer than the capacity.
    ///
    /// A whole piece is written before it is read, and must spare the window of its first token.
    pub fn ring(&self, window: usize) -> Option<usize> {
        let slots = window.checked_add(LONGEST_PIECE)?.checked_next_multiple_of(RING_STEP)?;
        (slots < self.capacity).then_some(slots)
    }

    /// `change` gives a result and the new state, from the old one with this `number`.
    pub fn revise<'t>(
        &self,
        t: &'t Tracer,
        number: usize,
        kind: Kind,
        shape: &[usize],
        change: impl FnOnce(Value<'t>) -> (Value<'t>, Value<'t>),
    ) -> Value<'t> {
        t.op("cache", &[], || {
            let dtype = if kind == Kind::Summary { F32 } else { self.dtype };
            let ty = Type::new(dtype, shape);
            let blank = Tensor::deferred(dtype, shape, move || zeros(&ty))
                .map_err(|error| error.to_string())?;
            let name = format!("{}/{number}.{kind:?}", self.name).to_lowercase();
            let new = State { parameter: Parameter::new(&name, blank), kind };
            let state = lock(&self.states).entry(name).or_insert(new).parameter.clone();
            let (result, new) = change(t.parameter(&state));
            t.update(&state, new);
            Ok(result)
        })
    }
}
