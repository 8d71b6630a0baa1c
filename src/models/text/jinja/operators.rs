//! The operators `~` and `%`, which write values as Python does.
//!
//! MiniJinja has no hook for an operator. So a template is compiled here, and those two
//! instructions become calls of functions whose names no template can spell.

use super::python::{formattable, text};
use minijinja::formatting::{FormatStyle, format};
use minijinja::machinery::{self, CodeGenerator, Instruction, Token};
use minijinja::{AutoEscape, Environment, Error, State, Value, context};

const NAME: &str = "<string>";

pub(super) fn install(jinja: &mut Environment<'_>) {
    jinja.add_function("~", concatenate);
    jinja.add_function("%", modulo);
}

pub(super) fn render(
    jinja: &Environment<'_>,
    template: &str,
    variables: Value,
) -> Result<String, Error> {
    let template = without_constant_joins(jinja, template);
    let mut generator = CodeGenerator::new(NAME, &template);
    generator.compile_stmt(&machinery::parse(&template, NAME, jinja.syntax().clone())?);
    let (mut main, mut blocks) = generator.finish();
    for instructions in blocks.values_mut().chain([&mut main]) {
        let mut position = 0;
        while let Some(instruction) = instructions.get_mut(position) {
            match instruction {
                Instruction::StringConcat => *instruction = Instruction::CallFunction("~", Some(2)),
                Instruction::Rem => *instruction = Instruction::CallFunction("%", Some(2)),
                _ => {}
            }
            position += 1;
        }
    }
    let mut rendered = String::new();
    let output = &mut machinery::make_string_output(&mut rendered);
    machinery::eval(jinja, &main, variables, &blocks, output, AutoEscape::None)?;
    Ok(rendered)
}

/// MiniJinja joins two constants as it compiles. An empty operand between them, which it does not
/// take for a constant, leaves that to the run.
fn without_constant_joins(jinja: &Environment<'_>, template: &str) -> String {
    let mut changed = String::new();
    let mut copied = 0;
    // The parser reports a mistake, with its line.
    let tokens = machinery::tokenize(template, false, jinja.syntax().clone()).map_while(Result::ok);
    for (_, span) in tokens.filter(|(token, _)| matches!(token, Token::Tilde)) {
        let end = span.end_offset as usize;
        changed.extend([&template[copied..end], " ''|string ~"]);
        copied = end;
    }
    changed + &template[copied..]
}

fn concatenate(left: &Value, right: &Value) -> Result<String, Error> {
    Ok(text(left)? + &text(right)?)
}

/// A string is a format for the right operand, or for each item if that is a tuple.
fn modulo(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    let Some(pattern) = left.as_str() else {
        return state.env().compile_expression("left % right")?.eval(context! { left, right });
    };
    let items = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
    let items = items.iter().map(formattable).collect::<Result<Vec<_>, _>>()?;
    format(FormatStyle::Printf, pattern, &items).map(Value::from)
}
