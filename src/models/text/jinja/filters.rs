//! The tests and filters to which MiniJinja gives another meaning than Jinja does.

use super::python::{Keys, Written, arguments, formattable, repr, text};
use super::{indentation, invalid};
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters, functions};
use std::sync::LazyLock;

/// The default width of the `indent` filter.
const INDENT: i64 = 4;
/// The longest line that Python's `pprint` does not wrap.
const PPRINT_WIDTH: usize = 80;

/// Makes an argument into a value that MiniJinja writes as Python writes the argument.
type Conversion = fn(&Value) -> Result<Value, Error>;

/// MiniJinja's own filters that write values, each with how many of its first arguments it writes.
const WRITERS: [(&str, usize, Conversion); 8] = [
    ("capitalize", 1, as_text),
    ("lower", 1, as_text),
    ("safe", 1, as_text),
    ("title", 1, as_text),
    ("trim", 1, as_text),
    ("upper", 1, as_text),
    ("replace", 3, as_text),
    ("format", usize::MAX, formattable),
];

pub(super) fn install(jinja: &mut Environment<'_>) {
    jinja.add_test("iterable", is_iterable);
    // Jinja asks only for a length and for indexing, which strings and dicts have too.
    jinja.add_test("sequence", is_iterable);
    jinja.add_filter("string", text);
    jinja.add_filter("join", join);
    jinja.add_filter("indent", indent);
    jinja.add_filter("int", int);
    jinja.add_filter("escape", escape);
    jinja.add_filter("e", escape);
    jinja.add_filter("pprint", pprint);
    jinja.add_filter("truncate", truncate);
    jinja.add_function("range", range);
    for (name, count, convert) in WRITERS {
        jinja.add_filter(name, move |given: Rest<ValueOrKwargs>| {
            static UNCHANGED: LazyLock<Environment<'_>> = LazyLock::new(Environment::new);
            let mut given = given.into_values();
            for value in given.iter_mut().take(count) {
                *value = convert(value)?;
            }
            UNCHANGED.empty_state().apply_filter(name, &given)
        });
    }
}

fn as_text(value: &Value) -> Result<Value, Error> {
    let is_ready = value.is_kwargs() || value.kind() == ValueKind::String;
    if is_ready { Ok(value.clone()) } else { text(value).map(Value::from) }
}

fn pprint(value: &Value) -> Result<String, Error> {
    let line = repr(value, Keys::Sorted, 0)?;
    if line.chars().count() > PPRINT_WIDTH {
        return Err(invalid(format!("pprint cannot wrap more than {PPRINT_WIDTH} characters")));
    }
    Ok(line)
}

/// MiniJinja's takes its arguments only by name.
fn truncate(
    state: &mut State,
    value: &Value,
    given: Rest<Value>,
    named: Kwargs,
) -> Result<Value, Error> {
    let names = ["length", "killwords", "end", "leeway"];
    let values = names.into_iter().zip(arguments(&given, named, names)?);
    let named = values.filter_map(|(name, value)| Some((name, value?))).collect();
    minijinja_contrib::filters::truncate(state, value, named)
}

/// It is written as its bounds, and not as a list.
fn range(first: isize, second: Option<isize>, step: Option<isize>) -> Result<Value, Error> {
    let items = Value::from_iter(functions::range(first, second, step)?.try_iter()?);
    let (start, end) = second.map_or((0, first), |end| (first, end));
    let step = step.filter(|&step| step != 1).map_or(String::new(), |step| format!(", {step}"));
    Ok(Value::from_object(Written { items, text: format!("range({start}, {end}{step})") }))
}

fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn join(items: &Value, given: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let [separator, attribute] = arguments(&given, named, ["d", "attribute"])?;
    let path = attribute.map(|path| path.to_string());
    let mut texts = Vec::new();
    for mut item in items.try_iter()? {
        for key in path.iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&key.parse::<usize>().map_or(Value::from(key), Value::from))?;
        }
        texts.push(text(&item)?);
    }
    Ok(texts.join(&text(&separator.unwrap_or_default())?))
}

/// Unlike MiniJinja's, it keeps a final line break.
fn indent(lines: &str, given: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let [width, first, blank] = arguments(&given, named, ["width", "first", "blank"])?;
    let margin = indentation(width.unwrap_or(INDENT.into()))?;
    let indents_first = first.is_some_and(|flag| flag.is_true());
    let indents_blank = blank.is_some_and(|flag| flag.is_true());
    let indented = |(number, line): (usize, &str)| {
        let has_margin =
            if number == 0 { indents_first } else { indents_blank || !line.is_empty() };
        if has_margin { format!("{margin}{line}") } else { line.into() }
    };
    Ok(format!("{lines}\n").lines().enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

/// What is no number gives the default, which is zero unless another is given.
fn int(state: &State, value: &Value, given: Rest<Value>, named: Kwargs) -> Result<Value, Error> {
    let [default, base] = arguments(&given, named, ["default", "base"])?;
    let base = base.map(u32::try_from).transpose()?;
    let default = default.unwrap_or(0.into());
    filters::int(state, value, Some(default), base, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

fn escape(value: &Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::String && value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let escaped =
        entities.into_iter().fold(text(value)?, |text, (sign, entity)| text.replace(sign, entity));
    Ok(Value::from_safe_string(escaped))
}
