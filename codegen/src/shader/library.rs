//! Functions written in WGSL, for what the language lacks or leaves loose.
//!
//! Each is a paragraph of its file. A shader gets those that it calls, and those that they name.

use indexmap::IndexMap;
use std::sync::LazyLock;

/// Each paragraph that declares something, by that name.
static ITEMS: LazyLock<IndexMap<&'static str, &'static str>> = LazyLock::new(|| {
    let files = [
        include_str!("float.wgsl"),
        include_str!("integer.wgsl"),
        include_str!("scaling.wgsl"),
        include_str!("fixed.wgsl"),
        include_str!("exact/word.wgsl"),
        include_str!("exact/rounded.wgsl"),
        include_str!("exact/soft.wgsl"),
        include_str!("exact/arithmetic.wgsl"),
        include_str!("exact/conversion.wgsl"),
        include_str!("exact/double.wgsl"),
    ];
    let paragraphs = files.into_iter().flat_map(|file| file.trim_end().split("\n\n"));
    let name = |text| words(text).find(|word| !matches!(*word, "fn" | "const" | "var" | "private"));
    paragraphs.filter_map(|text| Some((name(text)?, text))).collect()
});

/// The most trips of each loop that depends on data. Drivers unroll the others.
const LOOPS: &[(&str, usize)] = &[
    ("remainder", 32),
    ("power", 6),
    ("unsigned_power", 32),
    ("long_divide", 64),
    ("long_power", 64),
    ("exact_add_vec4", 4),
    ("exact_mul_vec4", 4),
    ("exact_div_vec4", 4),
    ("exact_fma_vec4", 4),
    ("exact_rem", 35),
];

/// The most times that one call of `name` loops.
pub(super) fn trips(name: &str) -> usize {
    static TRIPS: LazyLock<IndexMap<&str, usize>> = LazyLock::new(|| {
        let within = |item: Item| {
            LOOPS.iter().find(|(name, _)| *name == item.name).map_or(0, |&(_, trips)| trips)
        };
        ITEMS
            .keys()
            .map(|&name| (name, closure([name].into_iter()).into_iter().map(within).sum()))
            .collect()
    });
    TRIPS.get(name).copied().unwrap_or(0)
}

/// About how many instructions one call of `name` takes: its operators and calls.
pub(super) fn instructions(name: &str) -> usize {
    /// Longer functions have branches for rare operands, such as a sine's huge angles.
    const MOST: usize = 40;
    static INSTRUCTIONS: LazyLock<IndexMap<&str, usize>> = LazyLock::new(|| {
        let within = |item: Item| -> usize {
            let body = item.text.lines().filter(|line| line.starts_with(' '));
            let code = body.filter(|line| !line.trim_start().starts_with("//"));
            code.map(|line| line.matches(['*', '+', '/', '&', '|', '^', '(']).count()).sum()
        };
        let all = |name| closure([name].into_iter()).into_iter().map(within).sum::<usize>();
        ITEMS.keys().map(|&name| (name, all(name).min(MOST))).collect()
    });
    INSTRUCTIONS.get(name).copied().unwrap_or(1)
}

fn words(text: &'static str) -> impl Iterator<Item = &'static str> {
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .filter(|word| !word.is_empty())
}

/// A function, constant or variable of the library.
pub(super) struct Item {
    pub name: &'static str,
    pub text: &'static str,
}

/// The `called` functions and all that they need, in the library's order.
pub(super) fn closure(called: impl Iterator<Item = &'static str>) -> Vec<Item> {
    let mut is_needed = vec![false; ITEMS.len()];
    let mut pending: Vec<&str> = called.collect();
    while let Some(name) = pending.pop() {
        if let Some((at, _, text)) = ITEMS.get_full(name)
            && !std::mem::replace(&mut is_needed[at], true)
        {
            pending.extend(words(text));
        }
    }
    ITEMS
        .iter()
        .zip(is_needed)
        .filter(|(_, is_needed)| *is_needed)
        .map(|((&name, &text), _)| Item { name, text })
        .collect()
}
