//! Every behavioural test, in one binary so that it links once.

#[cfg(feature = "cli")]
mod commands;
mod compiler;
mod cpu;
mod gguf;
mod language;
mod models;
mod rewriting;
mod science;
mod stablehlo;
#[cfg(feature = "tokenizers")]
mod text;
mod training;
