//! A text or a pair as tokens, with where each came from, and padded batches of those.

use crate::models::Model;
use crate::models::heads::{Head, Pooler};
use crate::{Error, Result, Tensor};
use std::ops::Range;

/// One text, or a pair such as a query and a passage. It is made from a reference to any kind of
/// string, such as `&str` or `&String`, or from a tuple of two.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    pub(super) first: &'a str,
    pub(super) second: Option<&'a str>,
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Text<'a> {
    fn from(text: &'a T) -> Text<'a> {
        Text { first: text.as_ref(), second: None }
    }
}

impl<'a, A: AsRef<str> + ?Sized, B: AsRef<str> + ?Sized> From<(&'a A, &'a B)> for Text<'a> {
    fn from((first, second): (&'a A, &'a B)) -> Text<'a> {
        Text { first: first.as_ref(), second: Some(second.as_ref()) }
    }
}

/// The tokens of a [`Text`], with those that the model expects around it.
#[derive(Clone, Debug)]
pub struct Encoding {
    pub(super) tokens: Vec<Token>,
    /// The tokenizer's `truncation_side`.
    keeps_end: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Token {
    pub id: u32,
    type_id: u32,
    /// None for a token that was put around the texts.
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug)]
pub(super) struct Origin {
    /// One in the second text of a pair, and otherwise zero.
    part: usize,
    pub bytes: Range<usize>,
    pub word: Option<u32>,
}

impl Encoding {
    pub(super) fn new(inner: &tokenizers::Encoding, text: Text<'_>, keeps_end: bool) -> Encoding {
        let parts = [text.first, text.second.unwrap_or_default()];
        let token = |(at, part): (usize, Option<usize>)| Token {
            id: inner.get_ids()[at],
            type_id: inner.get_type_ids()[at],
            origin: part.filter(|_| inner.get_special_tokens_mask()[at] == 0).map(|part| Origin {
                part,
                bytes: whole_characters(parts[part], inner.get_offsets()[at]),
                word: inner.get_word_ids()[at],
            }),
        };
        let tokens = inner.get_sequence_ids().into_iter().enumerate().map(token).collect();
        Encoding { tokens, keeps_end }
    }

    /// Each token's id.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = u32> {
        self.tokens.iter().map(|token| token.id)
    }

    /// Each token's type. In BERT, that is one in the second text of a pair.
    pub fn types(&self) -> impl ExactSizeIterator<Item = u32> {
        self.tokens.iter().map(|token| token.type_id)
    }

    /// The bytes of its own text that each token stands for. None for one such as `[CLS]`.
    pub fn offsets(&self) -> impl ExactSizeIterator<Item = Option<Range<usize>>> {
        self.tokens.iter().map(|token| Some(token.origin.as_ref()?.bytes.clone()))
    }

    /// At most `length` of the tokens. Those such as `[SEP]` stay, and the longer text of a pair is
    /// cut first.
    pub fn truncated(&self, length: usize) -> Result<Encoding> {
        let [first, second] = self.lengths();
        let room = self.room_in(length)?;
        // The shorter text gets up to half. Of two that are as long, that is the first.
        let shorter = first.min(second).min(room / 2);
        let longer = first.max(second).min(room - shorter);
        let kept = if first <= second { [shorter, longer] } else { [longer, shorter] };
        let range = |whole, kept| if self.keeps_end { whole - kept..whole } else { 0..kept };
        Ok(self.keeping([range(first, kept[0]), range(second, kept[1])]))
    }

    /// The number of tokens in each text.
    pub(super) fn lengths(&self) -> [usize; 2] {
        [0, 1].map(|part| self.origins().filter(|origin| origin.part == part).count())
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.tokens.iter().filter_map(|token| token.origin.as_ref())
    }

    /// How many tokens of the texts fit in `length`, with those around them.
    pub(super) fn room_in(&self, length: usize) -> Result<usize> {
        let around = self.tokens.len() - self.origins().count();
        length.checked_sub(around).filter(|&room| room > 0).ok_or_else(|| {
            Error::Input(format!("{length} tokens leave no room beside the {around} special ones"))
        })
    }

    /// These tokens of each text, and all that were put around them.
    pub(super) fn keeping(&self, ranges: [Range<usize>; 2]) -> Encoding {
        let mut seen = [0, 0];
        let is_kept = |token: &&Token| {
            token.origin.as_ref().is_none_or(|&Origin { part, .. }| {
                seen[part] += 1;
                ranges[part].contains(&(seen[part] - 1))
            })
        };
        Encoding { tokens: self.tokens.iter().filter(is_kept).cloned().collect(), ..*self }
    }
}

/// Trimming a space that the tokenizer itself put in can leave an offset within a character.
fn whole_characters(text: &str, (start, end): (usize, usize)) -> Range<usize> {
    let start = (0..=start).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
    let end = (end.max(start)..text.len()).find(|&at| text.is_char_boundary(at));
    start..end.unwrap_or(text.len())
}

/// A model's inputs for several [`Encoding`]s, padded on the right to the longest.
#[derive(Clone, Debug)]
pub struct Batch {
    tensors: Vec<(&'static str, Tensor)>,
}

impl Batch {
    /// It has `input_ids` and `attention_mask`, and `token_type_ids` if `model` tells the texts of
    /// a pair apart by them. Each is `[batch, length]`.
    pub fn new<'e>(
        model: &Model,
        encodings: impl IntoIterator<Item = &'e Encoding>,
    ) -> Result<Batch> {
        let rows = Vec::from_iter(encodings);
        let length = rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
        let tensor = |padding: u32, of: fn(&Token) -> u32| {
            let places = rows.iter().flat_map(|row| (0..length).map(|at| row.tokens.get(at)));
            let values = Vec::from_iter(places.map(|token| token.map_or(padding, of) as i32));
            Tensor::new(&values, [rows.len(), length])
        };
        let mut tensors = vec![
            ("input_ids", tensor(padding_id(model).unwrap_or(0), |token| token.id)?),
            ("attention_mask", tensor(0, |_| 1)?),
        ];
        if takes_types(model) {
            tensors.push(("token_type_ids", tensor(0, |token| token.type_id)?));
        }
        Ok(Batch { tensors })
    }

    /// The tensors by name, for [`Model::graph`] or [`Function::run`](crate::Function::run).
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (*name, tensor))
    }
}

/// Some models find their positions or the end of a row by the config's padding. To the others,
/// the mask hides any token.
fn padding_id(model: &Model) -> Option<u32> {
    let id = model.config["pad_token_id"].as_f64()?;
    (0.0..model.vocabulary_size() as f64).contains(&id).then_some(id as u32)
}

/// A decoder that classifies by the last token finds it only by the config's padding.
pub(super) fn can_be_padded(model: &Model) -> bool {
    let head = model.head.as_deref();
    padding_id(model).is_some()
        || !matches!(head, Some(Head::Classifier { pooler: Some(Pooler::Last { .. }), .. }))
}

/// RoBERTa has one type for all tokens. GPT-2 has no table of types: it would look them up among
/// its words, and is not trained so.
pub(super) fn takes_types(model: &Model) -> bool {
    model.outline.token_types.is_some_and(|count| count > 1 && count != model.vocabulary_size())
}
