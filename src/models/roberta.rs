//! RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et al., 2020), as in transformers.
//!
//! They are BERT, but positions count from just past the id of the padding token. That token has
//! its id for a position, and is not counted.

use super::architecture::{Architecture, Ends, Network, Outline, overlaid, padding_id};
use super::bert::{self, Bert};
use super::checkpoint::settings;
use super::loader::Loader;
use super::pass::Pass;
use super::task::Lineage;
use crate::trace::require;
use crate::{DType, Result, Value};
use serde_json::{Value as Json, json};

#[derive(Debug)]
pub(super) struct Config {
    bert: bert::Config,
    padding: usize,
}

#[derive(Debug)]
pub(super) struct Roberta {
    bert: Bert,
    padding: i64,
}

impl Architecture for Roberta {
    type Config = Config;
    const BASE: &'static str = "roberta";
    const WORDS: &'static str = Bert::WORDS;
    const LINEAGE: Lineage = Lineage::Roberta;

    fn defaults(config: &Json) -> Json {
        let mut defaults = overlaid(Bert::defaults(config), &json!({"pad_token_id": 1}));
        if config["model_type"] == "roberta" {
            defaults["vocab_size"] = json!(50265);
        }
        defaults
    }

    fn read(config: &Json) -> Result<Config, String> {
        let padding = padding_id(config)?.and_then(|id| usize::try_from(id).ok());
        let padding = padding.ok_or("RoBERTa needs a pad_token_id to count positions from")?;
        Ok(Config { bert: settings(config)?, padding })
    }

    fn outline(Config { bert, padding }: &Config) -> Result<Outline, String> {
        let rows = bert.max_position_embeddings;
        require!(
            rows > padding + 1,
            "max_position_embeddings {rows} leaves no position past pad_token_id {padding}"
        );
        Ok(Outline { max_length: rows - padding - 1, ..Bert::outline(bert)? })
    }

    fn width(config: &Config) -> usize {
        config.bert.hidden_size
    }

    fn new(config: Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Roberta> {
        let mut bert = Bert::new(config.bert, base, ends)?;
        let table = &mut bert.embeddings.positions;
        *table = table.take().map(|table| table.padding_id(ends.padding));
        Ok(Roberta { bert, padding: config.padding as i64 })
    }
}

impl Network for Roberta {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let positions = pass.tokens.positions.unwrap_or_else(|| {
            let is_counted = (!pass.ids().equal(self.padding)).cast(DType::I32);
            is_counted.cumsum(1) * is_counted + self.padding
        });
        self.bert.hidden(&Pass::whole(pass.tokens.positions(positions)))
    }
}
