//! Running a model over many encodings, in padded batches of like lengths.

use crate::models::text::encoding::{Batch, Encoding, can_be_padded, takes_types};
use crate::models::{Model, Tokens};
use crate::{Device, Error, Function, Named, Numerics, Result, Tensor, Value};
use std::cmp::Reverse;

/// The tokens in a batch, with its padding. They fill a GPU, and BERT's activations for them take
/// a few hundred megabytes.
const BATCH_TOKENS: usize = 8192;
/// More rows than this differ too much in length, so that most of the batch would be padding.
const BATCH_ROWS: usize = 64;

#[derive(Debug)]
pub(super) struct Runner {
    model: Model,
    function: Function<'static>,
}

impl Runner {
    /// `body` gives f32 values for each row of a batch. It also gets all the inputs by name.
    pub fn new(
        model: &Model,
        device: &Device,
        numerics: Numerics,
        body: impl for<'t> Fn(&Model, Tokens<'t>, &Named<'t>) -> Value<'t> + Send + Sync + 'static,
    ) -> Runner {
        let own = model.clone();
        let function = Function::new(device, numerics, move |t, inputs| {
            let mut tokens =
                Tokens::new(inputs.get("input_ids")).mask(inputs.get("attention_mask"));
            if takes_types(&own) {
                tokens = tokens.types(inputs.get("token_type_ids"));
            }
            t.output("answer", body(&own, tokens, inputs));
        });
        Runner { model: model.clone(), function }
    }

    /// The answer for each encoding, in order. One that has values for each token leaves out those
    /// of the padding. Every batch also gets the `other` input.
    pub fn run(
        &self,
        encodings: &[Encoding],
        other: Option<(&str, &Tensor)>,
    ) -> Result<Vec<Vec<f32>>> {
        let length = |at: usize| encodings[at].tokens.len();
        // With the longest first, a lack of memory shows at once.
        let mut order = Vec::from_iter(0..encodings.len());
        order.sort_by_key(|&at| Reverse(length(at)));
        let most_rows = if can_be_padded(&self.model) { BATCH_ROWS } else { 1 };

        let mut answers = vec![Vec::new(); encodings.len()];
        let mut done = 0;
        while let Some(&longest) = order.get(done) {
            let count = (BATCH_TOKENS / length(longest).max(1)).clamp(1, most_rows);
            let rows = &order[done..order.len().min(done + count)];
            // A text within a short context has other positions than it would beside a longer one.
            let is_long = |at| self.model.outline.short_context.is_some_and(|own| length(at) > own);
            let rows = &rows[..rows.partition_point(|&at| is_long(at) == is_long(longest))];
            let batch = Batch::new(&self.model, rows.iter().map(|&at| &encodings[at]))?;
            let outputs = self.function.run(batch.iter().chain(other))?;
            let answer = outputs.get("answer")?;
            let values = answer.to_vec::<f32>()?;
            let stride = values.len() / rows.len();
            for (row, &at) in rows.iter().enumerate() {
                let kept =
                    if let &[_, _, width] = answer.shape() { length(at) * width } else { stride };
                answers[at] = values[row * stride..][..kept].to_vec();
            }
            done += rows.len();
            let total = order.len();
            tracing::trace!(target: "gradloom::progress", task = "sequences", done, total);
        }
        if !answers.iter().flatten().all(|value| value.is_finite()) {
            return Err(Error::Input("the model's results are not finite".into()));
        }
        Ok(answers)
    }
}
