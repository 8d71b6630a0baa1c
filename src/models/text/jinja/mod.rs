//! Jinja as transformers sets it up for chat templates.

mod filters;
mod json;
mod methods;
mod operators;
mod python;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use std::fmt::Write;

/// A template can nest a value without end, and writing it recurses. JSON input stops here too.
const DEEPEST: usize = 128;
/// Far more than any template uses, and too little to exhaust memory.
const WIDEST_INDENT: i64 = 1024;

pub(super) fn render(template: &str, variables: Value) -> Result<String, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_formatter(|output, _, value| Ok(output.write_str(&python::text(value)?)?));
    jinja.set_unknown_method_callback(methods::call);
    filters::install(&mut jinja);
    operators::install(&mut jinja);
    jinja.add_filter("tojson", json::tojson);
    jinja.add_function("raise_exception", |cause: String| Err::<Value, _>(invalid(cause)));
    jinja.add_function("strftime_now", strftime_now);
    // Jinja reads every line ending as a line feed, which matters after a checkout on Windows.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    operators::render(&jinja, &without_generation_tags(&template), variables)
}

/// transformers' own `generation` block only marks the assistant's part for training. It has a
/// scope of its own, so a `with` block stands in for it.
fn without_generation_tags(template: &str) -> String {
    let is_padding = |letter: char| letter.is_whitespace() || matches!(letter, '-' | '+');
    let replace =
        |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding)) {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.into(),
        };
    template.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

/// The local time, in a format of C's `strftime`.
fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is not a format for a time")))?;
    Ok(text)
}

/// The indent that an argument asks for, as a string or as a number of spaces.
fn indentation(width: Value) -> Result<String, Error> {
    if let Some(text) = width.as_str() {
        return Ok(text.into());
    }
    match i64::try_from(width)? {
        spaces @ ..=WIDEST_INDENT => Ok(" ".repeat(spaces.max(0) as usize)),
        _ => Err(invalid(format!("an indent is wider than {WIDEST_INDENT} spaces"))),
    }
}

fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}
