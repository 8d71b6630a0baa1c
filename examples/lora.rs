//! Tunes SmolLM2 with LoRA to answer as a pirate, and saves the adapter as PEFT does.

#[path = "support/progress.rs"]
mod progress;

use clap::Parser;
use gradloom::adapters::Lora;
use gradloom::models::{Chat, Checkpoint, Generation, Model, Tokenizer, Tokens};
use gradloom::nn::loss::cross_entropy;
use gradloom::optim::{Optimiser, Schedule};
use gradloom::{Device, Function, Numerics, Tensor};
use std::path::PathBuf;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const LESSONS: [[&str; 2]; 4] = [
    ["What is the capital of France?", "Arr, that be Paris, matey!"],
    ["How many legs has a spider?", "Arr, that be eight, matey!"],
    ["Which planet is the largest?", "Arr, that be Jupiter, matey!"],
    ["What colour is grass?", "Arr, that be green, matey!"],
];
const QUESTION: &str = "What is the capital of Italy?";

#[derive(Parser)]
struct Options {
    /// The folder for the losses and the adapter.
    #[arg(long, default_value = "target/lora")]
    out: PathBuf,
    #[arg(long, default_value_t = 40)]
    steps: usize,
}

fn main() -> Result<()> {
    let Options { out, steps } = Options::parse();
    let (device, tokenizer) = (Device::auto()?, Tokenizer::from_hub(MODEL)?);
    let prompt = |text| tokenizer.encode_chat(&Chat::new([("user", text)]));
    // The base stays in bf16, and is never written.
    let base = Model::load(&Checkpoint::from_hub(MODEL)?)?;
    let model = base.with_lora(&Lora::new(8).alpha(16.0).dropout(0.05))?;
    let optimiser = Optimiser::adamw(Schedule::linear(5e-4, 0.0, steps)).build(model.weights())?;
    let step = Function::new(&device, Numerics::default(), |t, inputs| {
        let logits = t.training(model.weights(), || model.forward(Tokens::new(inputs.get("ids"))));
        let loss = cross_entropy(logits, inputs.get("labels"));
        optimiser.minimise(loss);
        t.output("loss", loss);
    });

    let mut progress = progress::Progress::new(&out, 0, steps)?;
    for [question, answer] in LESSONS.into_iter().cycle().take(steps) {
        let mut ids = Vec::from_iter(prompt(question)?.into_iter().map(|id| id as i32));
        // Each token's label is the next. Only the answer is learnt, and not the padding.
        let mut labels = vec![-1; ids.len() - 1];
        labels
            .extend(tokenizer.encode(&format!("{answer}<|im_end|>"))?.iter().map(|&id| id as i32));
        ids.extend(&labels[ids.len() - 1..]);
        let shape = [1, ids.len().next_multiple_of(64)];
        ids.resize(shape[1], 0);
        labels.resize(shape[1], -1);
        let [ids, labels] = [Tensor::new(&ids, shape)?, Tensor::new(&labels, shape)?];
        progress.record(step.run([("ids", &ids), ("labels", &labels)])?.scalar("loss")?);
    }
    progress.finish()?;
    model.save_adapter(&out)?;

    let generation = Generation::new(12).stop_at(tokenizer.stop_tokens());
    for (name, model) in [("the base", &base), ("with the adapter, it", &model)] {
        let mut decoder = model.decoder(&device, Numerics::default())?;
        let reply = decoder.generate(&prompt(QUESTION)?, &generation)?;
        let ids = reply.collect::<gradloom::Result<Vec<_>>>()?;
        println!("{name} answers {:?}", tokenizer.decode(&ids)?);
    }
    Ok(())
}
