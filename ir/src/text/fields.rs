//! The parts of a node's line: `name %operand .. key=value .. : type`.

use super::RESULTS;
use crate::infer::require;
use crate::{Body, DType, Graph, Shape, Type};
use indexmap::IndexMap;
use std::str::FromStr;

/// A line, split up. Reading an attribute removes it, so that any that is left over is a mistake.
pub(super) struct Fields<'t> {
    pub name: &'t str,
    pub operands: Vec<&'t str>,
    pub ty: Type,
    /// Whether the line ends in the brace that opens a rule or a body.
    pub opens_graph: bool,
    /// The graphs in braces that follow it.
    pub graphs: Vec<Graph>,
    attributes: IndexMap<&'t str, String>,
}

impl<'t> Fields<'t> {
    pub fn read(line: &'t str) -> Result<Fields<'t>, String> {
        let (body, tail) = line.rsplit_once(':').ok_or("expected `:` and a type")?;
        let word = |text: &'t str| text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let (name, mut rest) = word(body.trim());
        let mut operands = Vec::new();
        let mut attributes = IndexMap::new();
        while let Some(text) = Some(rest.trim_start()).filter(|text| !text.is_empty()) {
            if text.starts_with('%') {
                operands.push(word(text).0);
                rest = word(text).1;
                continue;
            }
            let (key, text) =
                text.split_once('=').ok_or_else(|| format!("expected key=value, not `{text}`"))?;
            let value;
            (value, rest) = match text.split_once(']') {
                _ if text.starts_with('"') => quoted(text)?,
                Some((items, after)) if text.starts_with('[') => (format!("{items}]"), after),
                _ => (word(text).0.into(), word(text).1),
            };
            require!(attributes.insert(key, value).is_none(), "`{key}` is given twice");
        }
        let ty = parse_type(tail.strip_suffix('{').unwrap_or(tail).trim())?;
        Ok(Fields {
            name,
            operands,
            ty,
            opens_graph: tail.ends_with('{'),
            graphs: Vec::new(),
            attributes,
        })
    }

    /// Gives the line an attribute that its text leaves out.
    pub fn imply(&mut self, key: &'static str, value: &str) {
        self.attributes.insert(key, value.into());
    }

    pub fn has(&self, key: &str) -> bool {
        self.attributes.contains_key(key)
    }

    /// An attribute, as `convert` understands it.
    pub fn with<T>(
        &mut self,
        key: &str,
        convert: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, String> {
        let text = self
            .attributes
            .shift_remove(key)
            .ok_or_else(|| format!("{} needs `{key}`", self.name))?;
        convert(&text).ok_or_else(|| format!("`{text:.60}` is not a valid `{key}`"))
    }

    pub fn get<T: FromStr>(&mut self, key: &str) -> Result<T, String> {
        self.with(key, |text| text.parse().ok())
    }

    pub fn optional<T: FromStr>(&mut self, key: &str) -> Result<Option<T>, String> {
        self.has(key).then(|| self.get(key)).transpose()
    }

    pub fn numbers(&mut self, key: &str) -> Result<Shape, String> {
        self.with(key, |text| list(text, |item| item.parse().ok()))
    }

    /// A list with a number for each axis of the result.
    pub fn per_axis(&mut self, key: &str) -> Result<Shape, String> {
        let numbers = self.numbers(key)?;
        require!(
            numbers.len() == self.ty.rank(),
            "`{key}` needs a number for each axis of {}",
            self.ty
        );
        Ok(numbers)
    }

    /// The length of one axis of the result.
    pub fn length(&self, axis: usize) -> Result<usize, String> {
        Ok(crate::infer::along(&self.ty, axis)?.shape[axis])
    }

    pub fn take_rule(&mut self) -> Result<Body, String> {
        let rule = self.graphs.pop();
        Body::new(rule.ok_or_else(|| format!("{} needs a rule in braces", self.name))?)
    }

    pub fn take_bodies<const N: usize>(&mut self) -> Result<[Body; N], String> {
        let bodies: Vec<Body> = self.graphs.drain(..).map(Body::new).collect::<Result<_, _>>()?;
        let wanted = if N == 1 { "one body" } else { "two bodies" };
        bodies.try_into().map_err(|_| format!("{} needs {wanted} in braces", self.name))
    }

    pub fn finish(self) -> Result<(), String> {
        require!(self.graphs.is_empty(), "{} takes no rule", self.name);
        self.attributes
            .first()
            .map_or(Ok(()), |(key, _)| Err(format!("{} takes no `{key}`", self.name)))
    }
}

/// `[a, b, ..]`.
pub(super) fn list<T, C: FromIterator<T>>(
    text: &str,
    item: impl Fn(&str) -> Option<T>,
) -> Option<C> {
    text.strip_prefix('[')?
        .strip_suffix(']')?
        .trim()
        .split_terminator(',')
        .map(|text| item(text.trim()))
        .collect()
}

fn parse_type(text: &str) -> Result<Type, String> {
    if text == RESULTS {
        return Ok(Type::of_results());
    }
    let parsed = DType::ALL.iter().find_map(|&dtype| {
        Some(Type {
            dtype,
            shape: list(text.strip_prefix(&dtype.to_string())?, |item| item.parse().ok())?,
        })
    });
    let ty = parsed.ok_or_else(|| format!("expected a type such as f32[2, 3], not `{text}`"))?;
    ty.check()?;
    Ok(ty)
}

/// The JSON string that `text` begins with, and what follows it.
pub(super) fn quoted(text: &str) -> Result<(String, &str), String> {
    let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
    let name = strings.next().and_then(Result::ok).ok_or("expected a name in double quotes")?;
    Ok((name, &text[strings.byte_offset()..]))
}
