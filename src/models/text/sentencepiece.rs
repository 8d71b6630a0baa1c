//! SentencePiece's BPE, which has a score for each token and no list of merges.
//!
//! It starts from characters. Of all neighbours that make a token together, it joins those with
//! the best score, until none are left. Equal scores go from left to right, which no ranked list
//! of merges can express. Llama's runs of spaces all have the same score.

use super::llama::SPACE;
use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use tokenizers::normalizers::{Prepend, Replace, Sequence};
use tokenizers::{Encoding, Model, NormalizerWrapper, OffsetType, Token, Tokenizer};

/// Spells spaces as SentencePiece does. If it `adds_space`, one goes before the text and after each
/// special token.
pub(super) fn normalizer(adds_space: bool) -> tokenizers::Result<Sequence> {
    let prefix = adds_space.then(|| NormalizerWrapper::from(Prepend::new(SPACE.into())));
    Ok(Sequence::new(prefix.into_iter().chain([Replace::new(" ", SPACE)?.into()]).collect()))
}

/// By id.
pub(super) struct Scores(pub Vec<f32>);

/// Two neighbours that make a token, by their bytes in the text. The greatest is joined first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    score: Score,
    start: Reverse<usize>,
    middle: usize,
    end: usize,
}

#[derive(PartialEq)]
struct Score(f32);

impl Eq for Score {}

impl Ord for Score {
    /// JSON has no NaN.
    fn cmp(&self, other: &Score) -> Ordering {
        self.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for Score {
    fn partial_cmp(&self, other: &Score) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Scores {
    /// The tokens of `text`, by the vocabulary, the added tokens and the normalizer of `tokenizer`.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        type_id: u32,
    ) -> tokenizers::Result<Encoding> {
        let added = tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        parts.tokenize(|part| self.tokens(tokenizer.get_model(), part.get()))?;
        parts.into_encoding(None, type_id, OffsetType::Byte)
    }

    fn tokens(&self, vocabulary: &impl Model, text: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for (start, end) in self.pieces(vocabulary, text) {
            let piece = &text[start..end];
            if let Some(id) = vocabulary.token_to_id(piece) {
                tokens.push(Token::new(id, piece.into(), (start, end)));
                continue;
            }
            for name in piece.bytes().map(|byte| format!("<0x{byte:02X}>")) {
                let missing = || format!("the vocabulary has neither {piece:?} nor {name}");
                let id = vocabulary.token_to_id(&name).ok_or_else(missing)?;
                tokens.push(Token::new(id, name, (start, end)));
            }
        }
        Ok(tokens)
    }

    /// Where each piece starts and ends, once no more can be joined.
    fn pieces(&self, vocabulary: &impl Model, text: &str) -> Vec<(usize, usize)> {
        // A doubly linked list: the end of the piece that starts at a byte, and the reverse.
        let mut ends = vec![None; text.len() + 1];
        let mut starts = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            ends[start] = Some(start + character.len_utf8());
            starts[start + character.len_utf8()] = Some(start);
        }
        let candidate = |middle: usize, starts: &[Option<usize>], ends: &[Option<usize>]| {
            let (start, end) = (starts[middle]?, ends[middle]?);
            let score = Score(self.0[vocabulary.token_to_id(&text[start..end])? as usize]);
            Some(Candidate { score, start: Reverse(start), middle, end })
        };
        let mut queue =
            BinaryHeap::from_iter((0..text.len()).filter_map(|at| candidate(at, &starts, &ends)));
        while let Some(Candidate { start: Reverse(start), middle, end, .. }) = queue.pop() {
            // Either may have been joined to another piece since.
            if (starts[middle], ends[middle]) != (Some(start), Some(end)) {
                continue;
            }
            (starts[middle], ends[middle]) = (None, None);
            (starts[end], ends[start]) = (Some(start), Some(end));
            queue.extend([start, end].into_iter().filter_map(|at| candidate(at, &starts, &ends)));
        }
        ends.into_iter().enumerate().filter_map(|(start, end)| Some((start, end?))).collect()
    }
}
