//! The `gradloom` command.

// The printing macros panic if their stream is closed. `console` has what to use instead.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod ablation;
mod adapting;
mod answering;
mod arguments;
mod bench;
mod check;
mod cliffs;
mod console;
mod generate;
mod inputs;
mod inspecting;
mod memory;
mod model;
mod progress;
mod running;
mod sparing;
mod sweep;
mod tensors;
mod texts;

use arguments::{Arguments, Command};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use console::{note, say};
use gradloom::suite::Outcome;
use std::process::ExitCode;

fn main() -> ExitCode {
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => execute(arguments),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => console::check_stdout(help.print()),
    };
    progress::clear();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            note(format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn execute(arguments: Arguments) -> Outcome {
    if let Some(conflict) = arguments.conflict() {
        Arguments::command().error(ErrorKind::ArgumentConflict, conflict).exit();
    }
    console::start_log(arguments.options.verbose);
    let Arguments { command, options } = arguments;
    match command {
        Command::Run(job) => progress::during(|| running::run(&job, &options)),
        Command::Grad { job, wrt } => progress::during(|| running::grad(&job, &wrt, &options)),
        Command::Explain { model, sample, train, format } => {
            inspecting::explain(&model, &sample, train, format, &options)
        }
        Command::Emit { model, sample, format, weights } => {
            inspecting::emit(&model, &sample, format, weights.as_deref(), &options)
        }
        Command::Check { exhaustive: Some(names), .. } => check::functions(&names, &options),
        Command::Check { model: Some(model), sample, .. } => {
            check::model(&model, &sample, &options)
        }
        Command::Check { model: None, only, .. } => {
            check::device(only.as_deref().unwrap_or(""), &options)
        }
        Command::Profile { model, sample, train, format } => {
            inspecting::profile(&model, &sample, train, format, &options)
        }
        Command::Bench(request) => bench::bench(&request, &options.for_timing()),
        Command::Cliffs { only } => cliffs::cliffs(&only, &options.untuned()),
        Command::Generate(request) => generate::generate(&request, &options),
        Command::Embed(request) => answering::embed(&request, &options),
        Command::Classify(request) => answering::classify(&request, &options),
        Command::Tag(request) => answering::tag(&request, &options),
        Command::Tokenize(request) => answering::tokenize(&request),
        Command::Sweep => sweep::sweep(&options),
        Command::Devices => inspecting::devices(&options),
    }
}
