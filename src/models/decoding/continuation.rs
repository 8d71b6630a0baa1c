//! The iterator over generated tokens. It runs the prefill, and then one decoding step for each
//! token.

use super::Decoder;
use super::batch::Request;
use super::sequence::{Form, chosen};
use crate::backend::waiting::{block, may_block};
use crate::{Outputs, Program, Result, Tensor};

/// The tokens that [`Decoder::generate`] writes. An error is the last item.
#[derive(Debug)]
#[must_use = "no token is chosen until it is asked for"]
pub struct Continuation<'d> {
    decoder: &'d mut Decoder,
    form: Form,
    stop_tokens: Vec<u32>,
    /// The prompt, and the tokens that have been given.
    tokens: Vec<u32>,
    /// The length at which they end.
    end: usize,
    reused: usize,
    /// The run that chose the last token.
    last: Option<Outputs>,
    /// The run that chooses the next, if it has been queued.
    ahead: Option<Outputs>,
    has_stopped: bool,
}

impl<'d> Continuation<'d> {
    pub(super) fn new(decoder: &'d mut Decoder, request: Request) -> Self {
        let Request { tokens, end, generation, rule, .. } = request;
        Continuation {
            decoder,
            form: Form { piece: None, rule, keeps_logits: generation.keeps_logits },
            stop_tokens: generation.stop_tokens,
            tokens,
            end,
            reused: 0,
            last: None,
            ahead: None,
            has_stopped: false,
        }
    }

    /// How many tokens of the prompt were in the cache already, once the first token has been
    /// given.
    pub fn reused_tokens(&self) -> usize {
        self.reused
    }

    /// The `[vocabulary]` logits that the last token was chosen from, with
    /// [`keep_logits`](super::Generation::keep_logits).
    pub fn logits(&self) -> Option<&Tensor> {
        self.last.as_ref()?.get("logits").ok()
    }

    /// The prompt, and the tokens that have followed it so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether it has come to a stop token, as opposed to running out of room.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The program that runs for each token after the first, to inspect or to profile. It takes no
    /// inputs.
    #[doc(hidden)]
    pub fn program(&mut self) -> Result<&Program> {
        if self.last.is_none() {
            self.decoder.sequence.reserve(self.tokens.len(), self.end);
        }
        block(self.decoder.sequence.program(self.form))
    }

    /// [`Iterator::next`] without blocking, as a browser needs.
    pub async fn next_async(&mut self) -> Option<Result<u32>> {
        if self.has_stopped || self.tokens.len() >= self.end {
            return None;
        }
        let token = self.advance().await;
        match token {
            Ok(token) if self.stop_tokens.contains(&token) => self.has_stopped = true,
            Ok(token) => self.tokens.push(token),
            Err(_) => {
                self.end = 0;
                self.decoder.forget();
            }
        }
        (!self.has_stopped).then_some(token)
    }

    /// Whether the token after this many is wanted, and the cache has room for the step that
    /// chooses it.
    fn can_step(&self, length: usize) -> bool {
        length < self.end && length <= self.decoder.sequence.cache.capacity
    }

    async fn advance(&mut self) -> Result<u32> {
        let length = self.tokens.len();
        let outputs = match self.ahead.clone() {
            Some(outputs) => outputs,
            None if self.last.is_some() && self.can_step(length) => {
                self.decoder.sequence.history.is_whole = false;
                self.decoder.sequence.program(self.form).await?.run_async([]).await?
            }
            // A full cache gives way to a larger one, which is filled as for a prompt.
            None => {
                self.decoder.sequence.reserve(length, self.end);
                if self.can_step(length + 1) {
                    // Now, so that the tokens come evenly.
                    self.decoder.sequence.program(self.form).await?;
                }
                let (outputs, reused) = self.decoder.sequence.read(self.form, &self.tokens).await?;
                self.reused = self.reused.max(reused);
                outputs
            }
        };
        // In case this future is dropped, so that the step is not taken twice.
        self.ahead = Some(outputs.clone());
        // A GPU has the token already, so it can take the next step while the host waits to hear of
        // this one.
        let token = outputs.get("token")?;
        let is_due = self.can_step(length + 1) && may_block();
        let mut next = None;
        self.decoder.sequence.history.is_whole = false;
        token.download_during(|| next = is_due.then(|| self.program()?.run([]))).await?;
        let token = token.to_scalar()?;
        (self.last, self.ahead) = (Some(outputs), next.transpose()?);
        let token = chosen(token, length)?;

        let history = &mut self.decoder.sequence.history;
        history.tokens.extend(&self.tokens[history.tokens.len()..]);
        history.tokens.extend(self.ahead.as_ref().map(|_| token));
        history.is_whole = true;
        Ok(token)
    }
}

impl Iterator for Continuation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        block(async { self.next_async().await.transpose() }).transpose()
    }
}
