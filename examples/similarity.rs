//! Embeds sentences with a model from the Hugging Face hub, and ranks them by their similarity to a
//! query.

use clap::Parser;
use gradloom::models::TextModel;
use gradloom::{Device, Numerics, Result};
use std::process::ExitCode;

const SENTENCES: [&str; 5] = [
    "The central bank raised interest rates again.",
    "A kitten dozes in a patch of sunlight.",
    "Compilers fuse loops to save memory traffic.",
    "The dog chased a ball across the park.",
    "Knead the dough and let it rise overnight.",
];

#[derive(Parser)]
struct Options {
    #[arg(default_value = "My cat is asleep by the window.")]
    query: String,
    #[arg(default_values = SENTENCES)]
    sentences: Vec<String>,
    /// A model of sentence-transformers.
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
}

fn main() -> ExitCode {
    rank(Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn rank(Options { query, sentences, model }: Options) -> Result<()> {
    let embedder = TextModel::from_hub(&model)?.embedder(&Device::auto()?, Numerics::default())?;
    let vectors = embedder.embed([&query].into_iter().chain(&sentences))?;

    let cosines = vectors[1..].iter().map(|vector| cosine(&vectors[0], vector));
    let mut ranked = Vec::from_iter(cosines.zip(sentences));
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.iter().for_each(|(cosine, sentence)| println!("{cosine:6.3}  {sentence}"));
    Ok(())
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}
