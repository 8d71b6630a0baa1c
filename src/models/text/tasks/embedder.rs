//! Sentence embeddings, as sentence-transformers makes them.

use super::TextModel;
use super::modules::{General, Module, Modules, Poolings, Transformer};
use super::pooling::Pooling;
use super::runner::Runner;
use crate::models::text::Text;
use crate::{Device, Error, Keep, Numerics, Result, Tensor};

/// The least length by which PyTorch's `normalize` divides.
const LEAST_NORM: f64 = 1e-12;

/// Makes a vector of each text, with the checkpoint's own pooling, normalising and prompts.
#[derive(Debug)]
pub struct Embedder {
    source: TextModel,
    general: General,
    transformer: Transformer,
    pools_prompt: bool,
    runner: Runner,
}

impl TextModel {
    /// Without sentence-transformers' `modules.json`, a text's vector is the mean of its tokens'
    /// states, or in a language model the last one's. It is then not normalised.
    pub fn embedder(&self, device: &Device, numerics: Numerics) -> Result<Embedder> {
        let Modules { general, transformer, steps } = Modules::read(self.folder.as_deref())?;
        if let Some(kind) = general.model_type.as_ref().filter(|&own| own != "SentenceTransformer")
        {
            return Err(
                self.fault(format!("it is a {kind}, and only a SentenceTransformer embeds"))
            );
        }
        let (Poolings { modes, includes_prompt }, normalises) = self.poolings(steps.as_deref())?;
        let runner = Runner::new(&self.model, device, numerics, move |model, tokens, inputs| {
            let hidden = model.hidden(tokens);
            let (mask, skipped) = (inputs.get("attention_mask"), inputs.get("skipped"));
            let parts = Vec::from_iter(modes.iter().map(|mode| mode.pool(hidden, mask, skipped)));
            let vectors = hidden.tracer().concat(&parts, 1);
            match normalises {
                true => vectors / (vectors * vectors).sum(Keep(1)).sqrt().maximum(LEAST_NORM),
                false => vectors,
            }
        });
        let source = self.clone();
        Ok(Embedder { source, general, transformer, pools_prompt: includes_prompt, runner })
    }

    /// How the modules after the transformer pool, and whether they normalise.
    fn poolings(&self, steps: Option<&[Module]>) -> Result<(Poolings, bool)> {
        let Some((steps, folder)) = steps.zip(self.folder.as_deref()) else {
            let mode = if self.model.is_language_model() { Pooling::Last } else { Pooling::Mean };
            tracing::warn!("the model has no modules.json, so its pooling is taken to be {mode:?}");
            return Ok((Poolings { modes: vec![mode], includes_prompt: true }, false));
        };
        match steps {
            [pooling, rest @ ..]
                if pooling.is("Pooling") && rest.iter().all(|step| step.is("Normalize")) =>
            {
                Ok((pooling.poolings(folder)?, !rest.is_empty()))
            }
            _ => {
                let classes = Vec::from_iter(steps.iter().map(|step| &step.class));
                Err(self.fault(format!(
                    "the modules {classes:?} are not supported, only Pooling and then Normalize"
                )))
            }
        }
    }
}

impl Embedder {
    /// The vector of each text, after the checkpoint's default prompt if it has one.
    pub fn embed(&self, texts: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let prompt = self.general.default_prompt().map_err(|cause| self.source.fault(cause))?;
        self.embed_with_prompt(prompt, texts)
    }

    /// The vector of each text after `prompt`, such as `"query: "`.
    pub fn embed_with_prompt(
        &self,
        prompt: &str,
        texts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<Vec<f32>>> {
        let prepare = |text: &str| self.transformer.prepare(prompt, text);
        let texts = Vec::from_iter(texts.into_iter().map(|text| prepare(text.as_ref())));
        let limit = self.source.max_length(self.transformer.max_seq_length);
        let encodings = self.source.encode(texts.iter().map(Text::from), limit)?;

        let skipped = if self.pools_prompt { 0 } else { self.prompt_length(&prepare(""))? };
        if let Some(at) = encodings.iter().position(|own| own.tokens.len() <= skipped) {
            return Err(Error::Input(format!("text {} has no tokens after its prompt", at + 1)));
        }
        let skipped = Tensor::scalar(skipped as i32);
        let mut vectors = self.runner.run(&encodings, Some(("skipped", &skipped)))?;
        if let Some(width) = self.general.truncate_dim {
            vectors.iter_mut().for_each(|vector| vector.truncate(width));
        }
        Ok(vectors)
    }

    /// The text of the checkpoint's prompt with a name such as `query`.
    pub fn prompt(&self, name: &str) -> Result<&str> {
        self.general.prompt(name).map_err(Error::Input)
    }

    /// The tokens up to the end of a prompt, with any such as `[CLS]` before it.
    fn prompt_length(&self, prompt: &str) -> Result<usize> {
        let tokens = self.source.tokenizer.tokenize(prompt)?.tokens;
        Ok(tokens.iter().rposition(|token| token.origin.is_some()).map_or(0, |last| last + 1))
    }
}
