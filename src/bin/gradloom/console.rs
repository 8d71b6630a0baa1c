//! Writing to stdout and stderr, either of which may be closed or full.

use crate::{Outcome, progress};
use std::fmt::Display;
use std::io::{self, Write};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Prints a result.
pub fn say(text: impl Display) -> Outcome {
    check_stdout(writeln!(io::stdout().lock(), "{}", text.to_string().trim_end()))
}

/// Judges a write to stdout. A reader that has seen enough, such as `head`, is no failure.
pub fn check_stdout(written: io::Result<()>) -> Outcome {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to stdout: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Prints progress, a warning or an error. If nobody can read it, the command goes on.
pub fn note(text: impl Display) {
    let _ = progress::suspend(|| writeln!(io::stderr().lock(), "{text}"));
}

/// Sends the library's log to stderr. On a terminal, its progress becomes bars.
pub fn start_log(is_verbose: bool) {
    let level = if is_verbose { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let has_bars = progress::is_shown();
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| AboveBars)
        // It would report a failed write with `eprintln!`, which panics when that fails too.
        .log_internal_errors(false)
        .with_target(false)
        .without_time();
    let logged = Targets::new()
        .with_default(level)
        .with_target(progress::TARGET, if has_bars { LevelFilter::OFF } else { level });
    let drawn = Targets::new().with_target(
        progress::TARGET,
        if has_bars { LevelFilter::TRACE } else { LevelFilter::OFF },
    );
    tracing_subscriber::registry()
        .with(lines.with_filter(logged))
        .with(progress::Bars.with_filter(drawn))
        .init();
}

/// Stderr, for whole lines.
struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        progress::suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
