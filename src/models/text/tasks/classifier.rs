//! Labels for a text or a pair, with the scores of transformers' pipeline or of a cross-encoder.

use super::TextModel;
use super::modules::{Modules, Transformer};
use super::runner::Runner;
use crate::models::text::Text;
use crate::{Device, Numerics, Result, Value};

/// Scores each label of a text, or of a pair such as a query and a passage.
#[derive(Debug)]
pub struct Classifier {
    source: TextModel,
    transformer: Transformer,
    /// A cross-encoder may have one, which goes before the first text.
    prompt: String,
    runner: Runner,
}

/// One of a classifier's labels, and its score for a text.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    name: String,
    score: f32,
}

impl Label {
    /// Its name in the config's `id2label`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A probability, or the logit if the checkpoint asks for that.
    pub fn score(&self) -> f32 {
        self.score
    }
}

/// What makes scores of the logits.
#[derive(Clone, Copy)]
enum Scoring {
    Logits,
    Sigmoid,
    /// A softmax over several labels, or the sigmoid of a single one.
    Probabilities,
}

impl Scoring {
    /// A cross-encoder's `activation` comes first. Older ones have theirs in the model's `config`.
    fn of(activation: Option<&str>, config: &serde_json::Value) -> Result<Scoring, String> {
        let activation = activation
            .or(config["sentence_transformers"]["activation_fn"].as_str())
            .or(config["sbert_ce_default_activation_function"].as_str());
        match (activation, config["problem_type"].as_str()) {
            (Some("torch.nn.modules.linear.Identity" | "torch.nn.Identity"), _)
            | (None, Some("regression")) => Ok(Scoring::Logits),
            (Some("torch.nn.modules.activation.Sigmoid" | "torch.nn.Sigmoid"), _)
            | (None, Some("multi_label_classification")) => Ok(Scoring::Sigmoid),
            (None, None | Some("single_label_classification")) => Ok(Scoring::Probabilities),
            (Some(other), _) => {
                Err(format!("the activation {other:?} is not supported, only Identity and Sigmoid"))
            }
            (None, Some(other)) => Err(format!("problem_type {other:?} is not supported")),
        }
    }

    fn apply(self, logits: Value<'_>) -> Value<'_> {
        match self {
            Scoring::Logits => logits,
            Scoring::Probabilities if logits.dim(-1) > 1 => logits.softmax(-1),
            Scoring::Probabilities | Scoring::Sigmoid => logits.sigmoid(),
        }
    }
}

impl TextModel {
    /// For a model whose class ends in `ForSequenceClassification`.
    pub fn classifier(&self, device: &Device, numerics: Numerics) -> Result<Classifier> {
        if self.labels_tokens() != Some(false) {
            return Err(self.wrong_head("classify texts", "ForSequenceClassification"));
        }
        let Modules { general, transformer, steps } = Modules::read(self.folder.as_deref())?;
        if let Some(step) = steps.iter().flatten().next() {
            let class = &step.class;
            return Err(
                self.fault(format!("the module {class:?} is not supported in a classifier"))
            );
        }
        let fault = |cause| self.fault(cause);
        let prompt = general.default_prompt().map_err(fault)?.into();
        let activation = general.activation_fn.as_deref();
        let scoring = Scoring::of(activation, &self.model.config).map_err(fault)?;
        let runner = Runner::new(&self.model, device, numerics, move |model, tokens, _| {
            scoring.apply(model.outputs(tokens).get("logits"))
        });
        Ok(Classifier { source: self.clone(), transformer, prompt, runner })
    }
}

impl Classifier {
    /// All labels for each text or pair, with the highest score first.
    pub fn classify<'a>(
        &self,
        texts: impl IntoIterator<Item: Into<Text<'a>>>,
    ) -> Result<Vec<Vec<Label>>> {
        let prepare = |Text { first, second }| {
            let second = second.map(|text| self.transformer.prepare("", text));
            (self.transformer.prepare(&self.prompt, first), second)
        };
        let prepared = Vec::from_iter(texts.into_iter().map(|text| prepare(text.into())));
        let texts =
            prepared.iter().map(|(first, second)| Text { first, second: second.as_deref() });
        let limit = self.source.max_length(self.transformer.max_seq_length);
        let scores = self.runner.run(&self.source.encode(texts, limit)?, None)?;
        Ok(scores.into_iter().map(|scores| self.ranked(scores)).collect())
    }

    fn ranked(&self, scores: Vec<f32>) -> Vec<Label> {
        let label = |(id, score)| Label { name: self.source.label(id), score };
        let mut labels = Vec::from_iter(scores.into_iter().enumerate().map(label));
        labels.sort_by(|a, b| b.score.total_cmp(&a.score));
        labels
    }
}
