//! Python's ways of taking arguments and of writing values.

use super::{DEEPEST, invalid};
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, Value};
use std::fmt;
use std::sync::Arc;

/// The arguments of a function with these parameters. None for one that is absent or `none`.
pub(super) fn arguments<const N: usize>(
    positional: &[Value],
    named: Kwargs,
    parameters: [&str; N],
) -> Result<[Option<Value>; N], Error> {
    if positional.len() > N {
        return Err(invalid(format!("there are more than {N} arguments")));
    }
    let mut values = [const { None }; N];
    for (position, name) in parameters.into_iter().enumerate() {
        let value = positional.get(position).cloned().or(named.get::<Option<Value>>(name)?);
        values[position] = value.filter(|value| !value.is_none());
    }
    named.assert_all_used()?;
    Ok(values)
}

/// A value as `str` writes it. MiniJinja differs in very small and very large floats, and in the
/// characters that it escapes within a container.
pub(super) fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => repr(value, Keys::AsGiven, 0),
    }
}

/// The order in which a dict is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keys {
    AsGiven,
    Sorted,
}

pub(super) fn repr(value: &Value, order: Keys, depth: usize) -> Result<String, Error> {
    if depth > DEEPEST {
        return Err(invalid(format!("a value nests more than {DEEPEST} deep")));
    }
    if let Some(written) = value.downcast_object_ref::<Written>() {
        return Ok(written.text.clone());
    }
    let inner = |item: Value| repr(&item, order, depth + 1);
    match value.kind() {
        ValueKind::Undefined => Ok("Undefined".into()),
        ValueKind::String => Ok(format!("{value:?}").chars().map(printable).collect()),
        ValueKind::Number if !value.is_integer() => Ok(float_text(value.clone().try_into()?)),
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(inner).collect::<Result<Vec<_>, _>>()?;
            Ok(match &items[..] {
                [only] if value.is_tuple() => format!("({only},)"),
                _ if value.is_tuple() => format!("({})", items.join(", ")),
                _ => format!("[{}]", items.join(", ")),
            })
        }
        ValueKind::Map => {
            let mut keys = Vec::from_iter(value.try_iter()?);
            if order == Keys::Sorted {
                keys.sort();
            }
            let entry = |key: &Value| {
                Ok(format!("{}: {}", inner(key.clone())?, inner(value.get_item(key)?)?))
            };
            let entries = keys.iter().map(entry).collect::<Result<Vec<_>, Error>>()?;
            Ok(format!("{{{}}}", entries.join(", ")))
        }
        _ => Ok(format!("{value:?}")),
    }
}

/// A character, or its escape if it shows nothing, as a no-break space does.
fn printable(letter: char) -> String {
    // Rust counts the same characters as printable. It also escapes an accent that comes first.
    let is_printable = !format!("a{letter}").escape_debug().any(|escaped| escaped == '{');
    match u32::from(letter) {
        _ if letter.is_ascii() || is_printable => letter.into(),
        code @ ..=0xff => format!("\\x{code:02x}"),
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// A container that is written as `text`, by MiniJinja too.
#[derive(Debug)]
pub(super) struct Written {
    pub items: Value,
    pub text: String,
}

impl Object for Written {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.items.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        formattable(&self.items.get_item(key).ok().filter(|item| !item.is_undefined())?).ok()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.items.try_iter().into_iter().flatten().collect())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// An argument for MiniJinja's formats, which write a float as Python does but not a container.
pub(super) fn formattable(value: &Value) -> Result<Value, Error> {
    if value.is_kwargs() {
        let named = |key: Value| Ok((key.to_string(), formattable(&value.get_item(&key)?)?));
        return Ok(value.try_iter()?.map(named).collect::<Result<Kwargs, Error>>()?.into());
    }
    Ok(match value.kind() {
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
            Value::from_object(Written { items: value.clone(), text: text(value)? })
        }
        _ => value.clone(),
    })
}

fn float_text(number: f64) -> String {
    // Rust's `Debug` turns to an exponent at the same sizes, but gives that no sign or padding.
    let text = format!("{number:?}").to_ascii_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    format!("{digits}e{:+03}", exponent.parse::<i32>().expect("an exponent is an integer"))
}
