//! The context of one forward pass: the tokens, their positions, the causal mask and the cache.
//!
//! A pass covers either whole sequences with no cache, as in training, or the next tokens of some
//! sequences, as in decoding. Layers reach the [`Cache`] only through [`Pass`], so each is written
//! once for both cases.

use super::Tokens;
use super::cache::{Cache, Kind};
use crate::DType::{Bool, F32};
use crate::nn::Embedding;
use crate::trace::require;
use crate::{Attention, Combine, Value};
use std::cell::{Cell, RefCell};
use std::fmt;

/// The tokens that a [`LanguageModel`](super::LanguageModel) is to read, and its way to earlier
/// ones.
///
/// They are whole sequences in training, and the next few tokens in decoding, which may end in
/// padding. A model that lets tokens meet only in [`attend`](Pass::attend) serves both.
pub struct Pass<'t> {
    pub(super) tokens: Tokens<'t>,
    /// `[batch or 1, length]`: how many tokens come before each. Unlike positions, users cannot
    /// choose them.
    pub(super) indices: Value<'t>,
    past: Option<Past<'t>>,
    /// How many states have been asked for. A state's number is its name in the cache.
    states: Cell<usize>,
    /// Those of each mixture of experts so far, if the config asks for them.
    pub(super) router_logits: RefCell<Vec<Value<'t>>>,
}

struct Past<'t> {
    cache: Cache,
    /// For a piece of a prompt, its first position and its number of tokens, after which it is
    /// padded.
    piece: Option<[Value<'t>; 2]>,
}

impl<'t> Pass<'t> {
    /// The `[batch, length]` ids.
    pub fn ids(&self) -> Value<'t> {
        self.tokens.ids
    }

    /// The `[batch or 1, length]` integer positions. They count from zero and stay below the
    /// model's `max_length`, unless they are those of [`Tokens::positions`].
    pub fn positions(&self) -> Value<'t> {
        let counted = || match &self.past {
            // A piece's padding may reach past the model's context.
            Some(Past { cache, piece: Some(_) }) => self.indices.minimum(cache.capacity as i64 - 1),
            _ => self.indices,
        };
        self.tokens.positions.unwrap_or_else(counted)
    }

    /// Causal [attention](Value::attention) of `[batch, heads, length, width]` queries over these
    /// `[batch, groups, length, width]` keys and values, and over those of all earlier tokens.
    ///
    /// All are f32. Each call has its own part of the cache, so every pass must make the same calls
    /// in the same order. To scale the scores otherwise, multiply the queries.
    #[track_caller]
    pub fn attend(&self, query: Value<'t>, key: Value<'t>, value: Value<'t>) -> Value<'t> {
        self.attend_with([query, key, value], None, None)
    }

    /// The same with a sliding `window`: each token sees that many, counting itself.
    #[track_caller]
    pub fn attend_within(
        &self,
        window: usize,
        query: Value<'t>,
        key: Value<'t>,
        value: Value<'t>,
    ) -> Value<'t> {
        self.attend_with([query, key, value], None, Some(window))
    }

    /// Whole sequences.
    pub(super) fn whole(tokens: Tokens<'t>) -> Pass<'t> {
        Pass::new(tokens, tokens.ids.tracer().arange(tokens.ids.dim(1)).unsqueeze(0), None)
    }

    /// `[batch, length]` ids that follow the first `start` tokens of each sequence in `cache`. A
    /// lone sequence may have a `count`, and the rest of its ids are then padding.
    pub(super) fn after(
        cache: &Cache,
        ids: Value<'t>,
        start: Value<'t>,
        count: Option<Value<'t>>,
    ) -> Pass<'t> {
        let past = Past { cache: cache.clone(), piece: count.map(|count| [start, count]) };
        Pass::new(
            Tokens::new(ids),
            ids.tracer().arange(ids.dim(1)) + start.reshape([ids.dim(0), 1]),
            Some(past),
        )
    }

    fn new(tokens: Tokens<'t>, indices: Value<'t>, past: Option<Past<'t>>) -> Pass<'t> {
        Pass { tokens, indices, past, states: Cell::new(0), router_logits: RefCell::default() }
    }

    /// The row of `table` for each position.
    pub(super) fn placed(&self, table: &Embedding) -> Value<'t> {
        match (self.tokens.positions, &self.past) {
            (Some(positions), _) => table.rows(positions),
            (None, Some(_)) => table.rows(self.indices),
            (None, None) => table.range(self.indices.tracer(), 0..self.indices.dim(1)),
        }
    }

    /// Whether any position reaches `length`, which must be the model's
    /// [`short_context`](super::architecture::Outline::short_context).
    pub(super) fn outgrows(&self, length: usize) -> Value<'t> {
        let known = |holds: bool| self.indices.tracer().full(Bool, [], f64::from(holds));
        match (self.tokens.positions, &self.past) {
            (Some(positions), _) => positions.max(..).greater_equal(length as i64),
            (None, Some(past)) => known(past.cache.capacity > length),
            (None, None) => known(self.indices.dim(1) > length),
        }
    }

    /// [`Pass::attend`], perhaps with another `scale` for the scores, and a sliding `window`.
    #[track_caller]
    pub(super) fn attend_with(
        &self,
        operands @ [query, key, value]: [Value<'t>; 3],
        scale: Option<f64>,
        window: Option<usize>,
    ) -> Value<'t> {
        let t = query.tracer();
        let scaled = |options: Attention<'t>| scale.map_or(options, |scale| options.scale(scale));
        t.op("attend", &operands, || {
            let [batch, length] = self.ids().dims();
            let fits = |x: &Value<'t>| {
                x.dtype() == F32 && x.rank() == 4 && [x.dim(0), x.dim(2)] == [batch, length]
            };
            require!(operands.iter().all(fits), "it takes f32[{batch}, heads, {length}, width]");
            require!(key.shape() == value.shape(), "keys and values must have one shape");
            require!(window != Some(0), "a window must hold at least one token");
            let Some(Past { cache, .. }) = &self.past else {
                return Ok(query.attention(key, value, scaled(self.visible(window))));
            };
            let (slots, is_visible) = self.in_cache(cache, window);
            // A token whose own value is not finite gets such logits, and the cache is then
            // dropped.
            let options =
                scaled(Attention::new().mask(is_visible.unsqueeze(1)).over_finite_values());
            let shape = [batch, 2, key.dim(1), is_visible.dim(2), key.dim(3)];
            let kind = if is_visible.dim(2) < cache.capacity { Kind::Ring } else { Kind::Keys };
            Ok(cache.revise(t, self.next_state(), kind, &shape, |old| {
                let new = t.stack(&[key, value], 1).cast(cache.dtype);
                let both =
                    old.scatter(3, slots.reshape([batch, 1, 1, length, 1]), new, Combine::Replace);
                let [key, value] = [0, 1].map(|part| both.at(1, part));
                (query.cast(cache.dtype).attention(key, value, options).cast(F32), both)
            }))
        })
    }

    /// Which tokens of whole sequences each sees.
    ///
    /// A window's mask depends on no data, and causality stays apart from it, so that kernels skip
    /// the later keys without reading a mask.
    fn visible(&self, window: Option<usize>) -> Attention<'t> {
        let causal = self.tokens.attention(true);
        match window.filter(|&window| window < self.indices.dim(1)) {
            Some(window) => {
                causal.mask(self.distances(self.indices.squeeze(0)).squeeze(0).less(window as i64))
            }
            None => causal,
        }
    }

    /// The slot of each token in a layer's cache, and the `[batch, length, slots]` slots that each
    /// sees.
    ///
    /// Padding comes last, so no token sees it, and later tokens overwrite its keys.
    fn in_cache(&self, cache: &Cache, window: Option<usize>) -> (Value<'t>, Value<'t>) {
        let t = self.indices.tracer();
        let own = self.indices.unsqueeze(-1);
        let Some(window) = window.filter(|&window| window < cache.capacity) else {
            return (self.indices, t.arange(cache.capacity).less_equal(own));
        };
        let (slots, ages) = match cache.ring(window) {
            // A slot holds the latest token whose index leaves that remainder.
            Some(count) => {
                let ages = (self.distances(t.arange(count)) + count as i64) % count as i64;
                (self.indices % count as i64, ages)
            }
            None => (self.indices, self.distances(t.arange(cache.capacity))),
        };
        (slots, ages.greater_equal(0) & ages.less_equal(own.minimum(window as i64 - 1)))
    }

    /// `[batch or 1, length, others]`: how far each token comes after each of these indices.
    fn distances(&self, others: Value<'t>) -> Value<'t> {
        self.indices.unsqueeze(-1) - others
    }

    /// `[batch, length, width]` with the `count` rows that came before it, which are zero at the
    /// start of a sequence.
    pub(super) fn with_earlier(&self, x: Value<'t>, count: usize) -> Value<'t> {
        let t = x.tracer();
        self.carry(&[x.dim(0), count, x.dim(2)], |earlier| {
            let all = t.concat(&[earlier, x], 1);
            let last = match self.piece() {
                Some([_, tokens]) => all.take(1, t.arange(count) + tokens),
                None => all.slice(1, x.dim(1)..),
            };
            (all, last)
        })
    }

    /// The result of `step`, which also takes and gives a state. That is zero at the start of a
    /// sequence.
    pub(super) fn carry(
        &self,
        shape: &[usize],
        step: impl FnOnce(Value<'t>) -> (Value<'t>, Value<'t>),
    ) -> Value<'t> {
        let t = self.indices.tracer();
        match &self.past {
            None => step(t.full(F32, shape, 0.0)).0,
            Some(past) => past.cache.revise(t, self.next_state(), Kind::Summary, shape, |old| {
                step(self.piece().map_or(old, |[start, _]| start.equal(0).select(0.0, old)))
            }),
        }
    }

    /// `[batch, length, width]`, with zeros for the tokens that the mask hides.
    pub(super) fn masked(&self, x: Value<'t>) -> Value<'t> {
        self.tokens.mask.map_or(x, |mask| mask.cast(Bool).unsqueeze(-1).select(x, 0.0))
    }

    /// `[.., length]`, with `neutral` for the padding of a prompt, which must leave a state as it
    /// is.
    pub(super) fn unpadded(&self, x: Value<'t>, neutral: f64) -> Value<'t> {
        self.piece()
            .map_or(x, |[_, count]| x.tracer().arange(x.dim(-1)).less(count).select(x, neutral))
    }

    fn next_state(&self) -> usize {
        self.states.replace(self.states.get() + 1)
    }

    fn piece(&self) -> Option<[Value<'t>; 2]> {
        self.past.as_ref()?.piece
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
