//! The heads of fine-tuned models, as in transformers: sequence classification, token
//! classification and extractive question answering.

use super::checkpoint::settings;
use super::layers::Activation;
use super::loader::Loader;
use super::task::{Lineage, Task};
use crate::nn::{Linear, dropout};
use crate::trace::require;
use crate::{Error, Result, Value};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

/// The labels of a config that names none. transformers saves no `id2label` for that many.
const DEFAULT_LABELS: usize = 2;
/// transformers' rate before a decoder's token classifier, if the config has none.
const DEFAULT_DROPOUT: f64 = 0.1;

/// The settings of all families' heads.
#[derive(Deserialize)]
struct Config {
    num_labels: Option<usize>,
    id2label: Option<Map<String, Json>>,
    classifier_dropout: Option<f64>,
    cls_dropout: Option<f64>,
    dropout: Option<f64>,
    qa_dropout: Option<f64>,
    seq_classif_dropout: Option<f64>,
    hidden_dropout: Option<f64>,
    hidden_dropout_prob: Option<f64>,
    pooler_dropout: Option<f64>,
    pooler_hidden_act: Option<Activation>,
    token_classification_bias: Option<bool>,
}

impl Config {
    fn labels(&self) -> usize {
        self.num_labels.or(self.id2label.as_ref().map(Map::len)).unwrap_or(DEFAULT_LABELS)
    }

    /// The rate before the last layer of a head.
    fn dropout(&self, lineage: Lineage, task: Task) -> f64 {
        let rate = match (lineage, task) {
            (Lineage::DistilBert, Task::QuestionAnswering) => self.qa_dropout,
            (Lineage::DistilBert, Task::SequenceClassification) => self.seq_classif_dropout,
            (Lineage::DistilBert, _) => self.dropout,
            (_, Task::QuestionAnswering) => Some(0.0),
            (Lineage::Bert | Lineage::Roberta, _) => {
                self.classifier_dropout.or(self.hidden_dropout_prob)
            }
            (Lineage::Deberta, Task::SequenceClassification) => {
                self.cls_dropout.or(self.hidden_dropout_prob)
            }
            (Lineage::Deberta, _) => self.hidden_dropout_prob,
            (_, Task::SequenceClassification) => Some(0.0),
            _ => self.classifier_dropout.or(self.hidden_dropout),
        };
        rate.unwrap_or(DEFAULT_DROPOUT)
    }
}

/// The head of a fine-tuned model.
#[derive(Debug)]
pub(super) enum Head {
    /// Without a pooler it labels each token.
    Classifier { pooler: Option<Pooler>, dropout: f64, output: Linear },
    /// Scores each token as the start of the answer, and as its end.
    Span { dropout: f64, output: Linear },
}

/// What makes one vector of a sequence.
#[derive(Debug)]
pub(super) enum Pooler {
    /// An encoder's: a layer over the first token.
    First { dropout: f64, dense: Linear, activation: Activation },
    /// A decoder's: the last token that is not `padding`, since only that has seen all others.
    Last { padding: Option<i64> },
}

/// What a head is made from.
pub(super) struct Site<'a, 's> {
    pub lineage: Lineage,
    pub config: &'a Json,
    /// Of the hidden state.
    pub width: usize,
    pub padding: Option<i64>,
    /// Where the network's weights are.
    pub base: &'a Loader<'s>,
    pub root: &'a Loader<'s>,
}

impl Head {
    /// None if the network does all of `task`.
    pub fn new(task: Task, site: &Site<'_, '_>) -> Result<Option<Head>> {
        let config = || settings::<Config>(site.config).map_err(Error::Input);
        let head = match task {
            Task::Features | Task::NextToken => return Ok(None),
            Task::SequenceClassification | Task::TokenClassification => {
                Head::classifier(task, &config()?, site)?
            }
            Task::QuestionAnswering => Head::Span {
                dropout: config()?.dropout(site.lineage, task),
                output: site.root.at("qa_outputs").head_linear(site.width, 2, true)?,
            },
        };
        Ok(Some(head))
    }

    fn classifier(task: Task, config: &Config, site: &Site<'_, '_>) -> Result<Head> {
        let is_pooled = task == Task::SequenceClassification;
        let pooler = is_pooled.then(|| Pooler::new(config, site)).transpose()?;
        let (name, has_bias) = match site.lineage {
            Lineage::Gpt2 | Lineage::Llama if is_pooled => ("score", false),
            Lineage::Llama => ("score", config.token_classification_bias.unwrap_or(true)),
            Lineage::Roberta if is_pooled => ("classifier.out_proj", true),
            _ => ("classifier", true),
        };
        let output = site.root.at(name).head_linear(site.width, config.labels(), has_bias)?;
        Ok(Head::Classifier { pooler, dropout: config.dropout(site.lineage, task), output })
    }

    /// Its outputs under transformers' names, from the `hidden` state of the tokens `ids`.
    #[track_caller]
    pub fn forward<'t>(&self, hidden: Value<'t>, ids: Value<'t>) -> Vec<(&'static str, Value<'t>)> {
        match self {
            Head::Classifier { pooler, dropout: rate, output } => {
                let features = match pooler {
                    Some(pooler) => pooler.forward(hidden, ids),
                    None => hidden,
                };
                vec![("logits", output.forward(dropout(features, *rate)))]
            }
            Head::Span { dropout: rate, output } => {
                let both = output.forward(dropout(hidden, *rate));
                vec![("start_logits", both.at(-1, 0)), ("end_logits", both.at(-1, 1))]
            }
        }
    }
}

impl Pooler {
    fn new(config: &Config, site: &Site<'_, '_>) -> Result<Pooler> {
        let width = site.width;
        let dense = |owner: &Loader<'_>, name: &str| owner.at(name).head_linear(width, width, true);
        Ok(match site.lineage {
            Lineage::Bert => Pooler::First {
                dropout: 0.0,
                dense: dense(site.base, "pooler.dense")?,
                activation: Activation::Tanh,
            },
            Lineage::Deberta => Pooler::First {
                dropout: config.pooler_dropout.unwrap_or(0.0),
                dense: dense(site.root, "pooler.dense")?,
                activation: config.pooler_hidden_act.unwrap_or(Activation::Gelu),
            },
            Lineage::DistilBert => Pooler::First {
                dropout: 0.0,
                dense: dense(site.root, "pre_classifier")?,
                activation: Activation::Relu,
            },
            Lineage::Roberta => Pooler::First {
                dropout: config.dropout(site.lineage, Task::SequenceClassification),
                dense: dense(site.root, "classifier.dense")?,
                activation: Activation::Tanh,
            },
            Lineage::Gpt2 | Lineage::Llama => Pooler::Last { padding: site.padding },
        })
    }

    /// From `[batch, length, width]` to `[batch, width]`.
    #[track_caller]
    fn forward<'t>(&self, hidden: Value<'t>, ids: Value<'t>) -> Value<'t> {
        let t = hidden.tracer();
        t.op("sequence classifier", &[ids], || match self {
            Pooler::First { dropout: rate, dense, activation } => {
                Ok(activation.forward(dense.forward(dropout(hidden.at(1, 0), *rate))))
            }
            Pooler::Last { padding: None } => {
                require!(
                    ids.dim(0) == 1,
                    "the config has no pad_token_id to find the end of each sequence by, so it \
                     takes one sequence at a time"
                );
                Ok(hidden.at(1, -1))
            }
            Pooler::Last { padding: Some(padding) } => {
                let last = ids.equal(*padding).select(0, t.arange(ids.dim(1))).max(1);
                let [batch, _, width] = hidden.dims();
                let rows = last.reshape([batch, 1, 1]).broadcast([batch, 1, width]);
                Ok(hidden.gather(1, rows).squeeze(1))
            }
        })
    }
}
