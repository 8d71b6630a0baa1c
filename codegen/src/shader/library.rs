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
        include_str!("exact/pair.wgsl"),
        include_str!("exact/exponential.wgsl"),
        include_str!("exact/logarithm.wgsl"),
        include_str!("exact/power.wgsl"),
        include_str!("exact/erf.wgsl"),
        include_str!("exact/sigmoid.wgsl"),
        include_str!("exact/angle.wgsl"),
        include_str!("exact/trigonometry.wgsl"),
        include_str!("exact/arc.wgsl"),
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
    ("double_divide", 57),
    ("double_root", 57),
    ("medium_reduction", 4),
    ("slow_fit", 10),
    // It divides twice.
    ("slow_sigmoid", 15 + 57),
    // The slow path for one lane is counted apart.
    ("exact_sigmoid_vec4", 4 + 3 * (15 + 2 * 57)),
    ("wave_of_vec4", 4 + 3 * (4 + 10)),
];

/// About how many instructions Exact's functions take on ordinary operands where `fma` is fused:
/// two for each rounding, with its barrier, and fifteen for a division. Most of their text is for
/// rare operands.
const QUICK_PATHS: &[(&[&str], usize)] = &[
    (&["exact_add", "exact_sub", "exact_mul"], 6),
    (&["exact_fma"], 12),
    (&["exact_div"], 20),
    (&["exact_sqrt"], 35),
    (&["exact_exp", "exact_log"], 65),
    (&["exact_atan", "exact_expm1", "exact_log1p", "double_add"], 100),
    (&["exact_acos", "exact_atanh", "exact_cosh", "exact_sinh", "exact_tanh"], 140),
    (&["exact_asin", "exact_cos", "exact_sigmoid", "exact_sin"], 170),
    (&["exact_acosh", "exact_asinh", "exact_tan"], 230),
    (&["exact_erf", "exact_pow"], 320),
];

/// The function that does what `name` does in four lanes, if one is written by hand.
pub(super) fn vector_form(name: &str) -> Option<&'static str> {
    ITEMS.get_key_value(&*format!("{name}_vec4")).map(|(&own, _)| own)
}

/// The most times that one call of `name` loops, for a result with this many lanes.
pub(super) fn trips(name: &str, lanes: usize) -> usize {
    static TRIPS: LazyLock<IndexMap<&str, usize>> = LazyLock::new(|| {
        let within = |item: Item| {
            LOOPS.iter().find(|(name, _)| *name == item.name).map_or(0, |&(_, trips)| trips)
        };
        ITEMS
            .keys()
            .map(|&name| (name, closure([name].into_iter()).into_iter().map(within).sum()))
            .collect()
    });
    let of = |name: &str| TRIPS.get(name).copied().unwrap_or(0);
    match lanes {
        4 => vector_form(name).map_or_else(|| 4 * of(name), of),
        _ => of(name),
    }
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
        let count = |name| {
            let quick = QUICK_PATHS.iter().find(|(names, _)| names.contains(&name));
            quick.map_or_else(|| all(name).min(MOST), |&(_, count)| count)
        };
        ITEMS.keys().map(|&name| (name, count(name))).collect()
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
