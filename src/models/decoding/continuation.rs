//! The tokens that follow a prompt.

use super::{Decoder, Form};
use crate::{Error, Outputs, Program, Result, Tensor};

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
    /// The run that chose the last token.
    last: Option<Outputs>,
    /// The run that chooses the next, if it was queued already.
    ahead: Option<Outputs>,
    has_stopped: bool,
}

impl<'d> Continuation<'d> {
    pub(super) fn new(decoder: &'d mut Decoder, form: Form, prompt: &[u32], end: usize, stop: &[u32]) -> Self {
        let (tokens, stop_tokens) = (prompt.into(), stop.into());
        Continuation { decoder, form, stop_tokens, tokens, end, last: None, ahead: None, has_stopped: false }
    }

    /// The `[vocabulary]` logits that the last token was chosen from, with [`keep_logits`](super::Generation::keep_logits).
    pub fn logits(&self) -> Option<&Tensor> {
        self.last.as_ref()?.get("logits").ok()
    }

    /// Whether it has come to a stop token, as opposed to running out of room.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The program that runs for each token after the first, to inspect or to profile. It takes no inputs.
    pub fn program(&mut self) -> Result<&Program> {
        self.decoder.program(self.form)
    }

    /// Whether the cache can take the last of this many tokens.
    fn has_room(&self, length: usize) -> bool {
        length <= self.decoder.sequence.cache.capacity
    }

    fn advance(&mut self) -> Result<u32> {
        let length = self.tokens.len();
        let outputs = match self.ahead.take() {
            Some(outputs) => outputs,
            None if self.last.is_some() && self.has_room(length) => self.program()?.run([])?,
            // A full cache gives way to a larger one, which is filled as for a prompt.
            None => {
                self.decoder.reserve(length, self.end);
                self.decoder.read(self.form, &self.tokens)?
            }
        };
        let token = outputs.get("token")?;
        // A GPU has the token already, so it can go on while the host waits to hear of it. The first is not held up.
        if token.on_host().is_none() && self.last.is_some() && length + 1 < self.end && self.has_room(length + 1) {
            self.ahead = Some(self.program()?.run([])?);
        }
        let token = u32::try_from(token.to_scalar::<i32>()?);
        self.last = Some(outputs);
        token.map_err(|_| Error::Input(format!("the model's logits after {length} tokens are not finite")))
    }
}

impl Iterator for Continuation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        if self.has_stopped || self.tokens.len() >= self.end {
            return None;
        }
        let token = self.advance();
        match token {
            Ok(token) if self.stop_tokens.contains(&token) => self.has_stopped = true,
            Ok(token) => self.tokens.push(token),
            // The cache may be lost, or hold NaNs that no mask would hide.
            Err(_) => {
                self.end = 0;
                self.decoder.replace_cache(0);
            }
        }
        (!self.has_stopped).then_some(token)
    }
}
