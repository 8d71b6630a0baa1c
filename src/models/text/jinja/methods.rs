//! The methods of Python's strings and containers that `minijinja_contrib` lacks, or has only in
//! part.

use super::invalid;
use super::python::{self, Written, arguments, formattable};
use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value, filters};
use minijinja_contrib::pycompat;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    name: &str,
    given: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), "split") => Ok(split(text, given, str::to_string)?.into()),
        // Splitting from the right is splitting the reversed text.
        (Some(text), "rsplit") => {
            let parts = split(text, given, |text| text.chars().rev().collect())?;
            Ok(parts.into_iter().rev().collect())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(given)?;
            let (found, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = found.map_or(whole, |(before, after)| [before, separator, after]);
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(given)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(given)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        (Some(text), "find" | "rfind") => {
            Ok(find(text, given, name == "rfind")?.map_or(Value::from(-1), Value::from))
        }
        (Some(text), "index" | "rindex") => {
            let position = find(text, given, name == "rindex")?;
            position.map(Value::from).ok_or_else(|| invalid("the substring is not there"))
        }
        (None, "index") if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) => {
            let (wanted,): (&Value,) = from_args(given)?;
            let position = value.try_iter()?.position(|item| item == *wanted);
            position.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        (Some(_), "format") => {
            let given = given.iter().map(formattable).collect::<Result<Vec<_>, _>>()?;
            pycompat::unknown_method_callback(state, value, name, &given)
        }
        (None, "keys" | "values" | "items") => {
            let view = pycompat::unknown_method_callback(state, value, name, given)?;
            let items = Value::from_iter(view.try_iter()?);
            let text = format!("dict_{name}({})", python::text(&items)?);
            Ok(Value::from_object(Written { items, text }))
        }
        _ => pycompat::unknown_method_callback(state, value, name, given),
    }
}

/// Splits the text as `orient` turns it, and turns each part back.
fn split(text: &str, given: &[Value], orient: fn(&str) -> String) -> Result<Vec<String>, Error> {
    let (given, named) = from_args(given)?;
    let [separator, most] = arguments(given, named, ["sep", "maxsplit"])?;
    let separator = separator.map(|separator| orient(&separator.to_string()).into());
    let parts =
        filters::split(&orient(text).into(), separator, most.map(i64::try_from).transpose()?)?;
    Ok(parts.try_iter()?.map(|part| orient(&part.to_string())).collect())
}

/// The position of a substring within optional bounds, all counted in characters.
fn find(text: &str, given: &[Value], is_from_right: bool) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<isize>, Option<isize>) = from_args(given)?;
    let length = text.chars().count();
    let position =
        |bound: isize| usize::try_from(bound).unwrap_or(length.saturating_add_signed(bound));
    let start = start.map_or(0, position);
    let end = end.map_or(length, position).min(length);
    if start > end {
        return Ok(None);
    }
    let part: String = text.chars().take(end).skip(start).collect();
    let byte = if is_from_right { part.rfind(wanted) } else { part.find(wanted) };
    Ok(byte.map(|byte| start + part[..byte].chars().count()))
}
