//! `generate`.

use crate::adapting::Adaptation;
use crate::arguments::Options;
use crate::model::language_model;
use crate::{Outcome, note, progress};
use clap::Args;
use gradloom::models::{Chat, Generation};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

#[derive(Args)]
pub struct Request {
    /// A .gguf file, a Hugging Face checkpoint folder, a hub id, or owner/name/FILE.gguf on the hub
    model: PathBuf,
    #[command(flatten)]
    adaptation: Adaptation,
    /// The text to continue, or with --chat, the user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Put the prompt in the model's chat template
    #[arg(long)]
    chat: bool,
    /// With --chat: the system's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system: Option<String>,
    /// With --chat: a variable for the template, such as enable_thinking=false
    #[arg(long = "variable", value_name = "NAME=JSON", value_parser = variable, requires = "chat")]
    variables: Vec<Variable>,
    /// With --chat: leave out the text that opens the assistant's message
    #[arg(long, requires = "chat")]
    no_generation_prompt: bool,
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Draw each token at random, from the logits divided by this [default: 0, the likeliest token]
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw only from this many of the likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<NonZeroUsize>,
    /// Draw only from the likeliest tokens that have this share of the probability
    #[arg(long, value_name = "P", value_parser = share, requires = "temperature")]
    top_p: Option<f64>,
    /// The seed of the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone)]
struct Variable {
    name: String,
    json: String,
}

fn variable(text: &str) -> Result<Variable, &'static str> {
    let (name, json) = text.split_once('=').ok_or("it must be NAME=JSON")?;
    // Were anything else taken for a string, `False` would be true.
    serde_json::from_str::<serde_json::Value>(json)
        .map_err(|_| "the value must be JSON, such as false, 3 or \"text\" with its quotes")?;
    Ok(Variable { name: name.into(), json: json.into() })
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&own| (0.0..=f32::MAX.into()).contains(&own))
        .ok_or("it must be a number from 0 up")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&own| own > 0.0 && own <= 1.0)
        .ok_or("it must be above 0, and at most 1")
}

impl Request {
    fn conversation(&self) -> gradloom::Result<Chat> {
        let system = self.system.as_deref().map(|text| ("system", text));
        let messages = system.into_iter().chain([("user", &*self.prompt)]);
        let chat = Chat::new(messages).add_generation_prompt(!self.no_generation_prompt);
        self.variables
            .iter()
            .try_fold(chat, |chat, Variable { name, json }| chat.variable(name, json))
    }

    fn generation(&self) -> Generation {
        let generation = Generation::new(self.max_tokens)
            .temperature(self.temperature.unwrap_or(0.0))
            .seed(self.seed);
        self.top_k
            .map(NonZeroUsize::get)
            .into_iter()
            .fold(generation, Generation::top_k)
            .top_p(self.top_p.unwrap_or(1.0))
    }
}

pub fn generate(request: &Request, options: &Options) -> Outcome {
    let mut spinner = Some(progress::spinner());
    let (device, (model, tokenizer)) = options.device_during(|| language_model(&request.model))?;
    let model = request.adaptation.apply(model)?;
    let prompt = match request.chat {
        true => tokenizer.encode_chat(&request.conversation()?)?,
        false => tokenizer.encode(&request.prompt)?,
    };
    let mut decoder = model.decoder(&device, options.numerics)?;
    let start = Instant::now();
    let mut continuation =
        decoder.generate(&prompt, &request.generation().stop_at(tokenizer.stop_tokens()))?;
    let mut stream = tokenizer.stream(&mut continuation)?;
    let mut wait = None;
    for piece in stream.by_ref().chain([Ok("\n".into())]) {
        // The weights are read, and the programs compiled, for the first piece.
        drop(spinner.take());
        wait.get_or_insert(start.elapsed());
        let mut out = io::stdout().lock();
        match out.write_all(piece?.as_bytes()).and_then(|()| out.flush()) {
            // The reader has seen enough.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            written => written.map_err(|error| format!("cannot write to stdout: {error}"))?,
        }
    }
    let pace = stream
        .tokens_per_second()
        .map_or(String::new(), |pace| format!(", then {pace:.1} tokens a second"));
    let count = continuation.tokens().len() - prompt.len();
    let wait = wait.unwrap_or_default().as_secs_f64();
    note(format!("{count} tokens after a prompt of {}: {wait:.2} s to start{pace}", prompt.len()));
    if count < request.max_tokens && !continuation.has_stopped() {
        note(format!("the model's context of {} tokens is full", model.max_length()));
    }
    Ok(())
}
