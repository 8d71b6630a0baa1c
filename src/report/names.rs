//! Names that differ only in their numbers, as those of repeated layers do.

use gradloom_ir::Origin;
use indexmap::{IndexMap, IndexSet};

/// The most numbers that are listed one by one.
const LISTED: usize = 4;

/// The runs of digits in a name, and the text between them, in order.
fn pieces(name: &str) -> impl Iterator<Item = &str> {
    let mut rest = name;
    std::iter::from_fn(move || {
        let starts_with_digit = rest.chars().next()?.is_ascii_digit();
        let end = rest.find(|own: char| own.is_ascii_digit() != starts_with_digit);
        let piece;
        (piece, rest) = rest.split_at(end.unwrap_or(rest.len()));
        Some(piece)
    })
}

/// What is left of a name when each of its numbers is 0.
pub(super) fn pattern(name: &str) -> String {
    let is_number = |piece: &str| piece.starts_with(|own: char| own.is_ascii_digit());
    pieces(name).map(|piece| if is_number(piece) { "0" } else { piece }).collect()
}

/// What the same op of each layer has in common: a line, or the pattern of a node's name.
pub(super) fn place(origin: &Origin) -> String {
    match origin {
        Origin::Label(label) => pattern(label),
        _ => origin.to_string(),
    }
}

/// One entry for the names of each pattern, such as `layer.{0..5}.weight`.
pub(super) fn compact<'n>(names: impl Iterator<Item = &'n str>) -> Vec<String> {
    joined_by_key(names.map(|name| (pattern(name), name.into())))
}

/// One entry for the origins of each [`place`].
pub(super) fn compact_origins<'o>(origins: impl Iterator<Item = &'o Origin>) -> Vec<String> {
    joined_by_key(origins.map(|origin| (place(origin), origin.to_string())))
}

/// The first of `entries`, with a count of the others.
pub(super) fn first(entries: &[String]) -> String {
    match entries {
        [first, others @ ..] if !others.is_empty() => format!("{first} (+{})", others.len()),
        _ => entries.concat(),
    }
}

fn joined_by_key(names: impl Iterator<Item = (String, String)>) -> Vec<String> {
    let mut groups = IndexMap::<String, IndexSet<String>>::new();
    for (key, name) in names {
        groups.entry(key).or_default().insert(name);
    }
    let entry = |names: &IndexSet<String>| {
        braced(names).unwrap_or_else(|| format!("{} and {} like it", names[0], names.len() - 1))
    };
    groups.values().map(entry).collect()
}

/// Names of one pattern as a shell's braces would give them, if that is exact and short.
fn braced(names: &IndexSet<String>) -> Option<String> {
    let mut columns = vec![IndexSet::new(); pieces(&names[0]).count()];
    for name in names {
        columns.iter_mut().zip(pieces(name)).for_each(|(column, piece)| column.extend([piece]));
    }
    let combinations = columns.iter().map(IndexSet::len).try_fold(1, usize::checked_mul)?;
    (combinations == names.len()).then(|| columns.into_iter().map(alternatives).collect())?
}

fn alternatives(mut numbers: IndexSet<&str>) -> Option<String> {
    numbers.sort_by_key(|&number| (number.len(), number));
    let numbers = Vec::from_iter(numbers);
    let value = |number: &str| number.parse::<u64>().ok();
    let is_next = |pair: &[&str]| {
        value(pair[1]).is_some_and(|next| next > 0 && value(pair[0]) == Some(next - 1))
    };
    match numbers[..] {
        [only] => Some(only.into()),
        [first, _, .., last] if numbers.windows(2).all(is_next) => {
            Some(format!("{{{first}..{last}}}"))
        }
        _ => (numbers.len() <= LISTED).then(|| format!("{{{}}}", numbers.join(","))),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn braces_stand_for_exactly_the_names_that_they_replace() {
        let compact = |names: &str| super::compact(names.split(' ')).join(" ");
        assert_eq!(compact("h.10.w h.10.b h.9.w h.8.w h.9.w"), "h.{8..10}.w h.10.b");
        assert_eq!(compact("h0.fc1 h0.fc2 h4.fc1 h4.fc2"), "h{0,4}.fc{1,2}");
        assert_eq!(compact("h0.fc1 h1.fc2"), "h0.fc1 and 1 like it");
        assert_eq!(compact("é_1 é_3 é_5 é_7 é_9"), "é_1 and 4 like it");
    }
}
