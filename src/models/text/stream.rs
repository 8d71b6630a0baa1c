//! Text as it is written.

use super::Tokenizer;
use crate::Result;
use crate::models::Continuation;
use std::time::Instant;

/// The pieces of text that [`Tokenizer::stream`] gives. A character that takes several tokens comes whole.
#[derive(Debug)]
#[must_use = "no text is written until it is asked for"]
pub struct Stream<'s, 'd> {
    tokenizer: &'s Tokenizer,
    continuation: &'s mut Continuation<'d>,
    /// The last few tokens, since a token's text can depend on those before it.
    window: Vec<u32>,
    /// The part of their text that is not new, and the number of its tokens.
    known: (String, usize),
    /// When each token came.
    times: Vec<Instant>,
}

impl<'s, 'd> Stream<'s, 'd> {
    pub(super) fn new(tokenizer: &'s Tokenizer, continuation: &'s mut Continuation<'d>) -> Result<Self> {
        let window = continuation.tokens().to_vec();
        let known = (tokenizer.decode(&window)?, window.len());
        Ok(Stream { tokenizer, continuation, window, known, times: Vec::new() })
    }

    /// The pace from the first token to the latest, which leaves out compiling and the prompt. It needs two tokens.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let [first, .., last] = self.times[..] else { return None };
        Some((self.times.len() - 1) as f64 / (last - first).as_secs_f64())
    }

    fn piece(&mut self) -> Result<Option<String>> {
        let (tokenizer, (text, count)) = (self.tokenizer, &mut self.known);
        for token in self.continuation.by_ref() {
            let piece =
                tokenizers::step_decode_stream(&tokenizer.inner, vec![token?], true, &mut self.window, text, count);
            self.times.push(Instant::now());
            if let Some(piece) = piece.map_err(|cause| tokenizer.fault(cause))? {
                return Ok(Some(piece));
            }
        }
        // What is left is the start of a character that never ended.
        let last = tokenizer.decode(&std::mem::take(&mut self.window))?;
        Ok(last.strip_prefix(&**text).filter(|rest| !rest.is_empty()).map(String::from))
    }
}

impl Iterator for Stream<'_, '_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.piece().transpose()
    }
}
