//! What a language model keeps of a sequence between passes: each attention layer's keys and values
//! (the KV cache), and each recurrent layer's state.

use crate::DType::F32;
use crate::backend::arrays::zeros;
use crate::sync::lock;
use crate::{Parameter, Tensor, Tracer, Value};
use gradloom_ir::Type;
use indexmap::IndexMap;
use std::sync::{Arc, Mutex};

/// The most tokens that one pass adds to a cache, with their padding.
pub(super) const LONGEST_PIECE: usize = 512;
/// A ring of keys is a multiple of this long, so that attention's blocks divide it.
const RING_STEP: usize = 128;

/// The states of one sequence. A layer's is made when it is first traced. Clones share them.
#[derive(Clone, Debug)]
pub(super) struct Cache {
    /// The most tokens.
    pub capacity: usize,
    states: Arc<Mutex<IndexMap<String, Parameter>>>,
}

impl Cache {
    pub fn new(capacity: usize) -> Cache {
        Cache { capacity, states: Arc::default() }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.states).values().map(|state| state.ty.bytes()).sum()
    }

    /// The slots of a ring that serves a sliding `window`, if they are fewer than the capacity.
    ///
    /// A whole piece is written before it is read, and must spare the window of its first token.
    pub fn ring(&self, window: usize) -> Option<usize> {
        let slots = window.checked_add(LONGEST_PIECE)?.checked_next_multiple_of(RING_STEP)?;
        (slots < self.capacity).then_some(slots)
    }

    /// `change` gives a result and the new state, from the old one.
    pub fn revise<'t>(
        &self,
        t: &'t Tracer,
        name: String,
        shape: &[usize],
        change: impl FnOnce(Value<'t>) -> (Value<'t>, Value<'t>),
    ) -> Value<'t> {
        t.op("cache", &[], || {
            let ty = Type::new(F32, shape);
            let blank = Tensor::deferred(F32, shape, move || zeros(&ty))
                .map_err(|error| error.to_string())?;
            let new = Parameter::new(&format!("cache/{name}"), blank);
            let state = lock(&self.states).entry(name).or_insert(new).clone();
            let (result, new) = change(t.parameter(&state));
            t.update(&state, new);
            Ok(result)
        })
    }
}
