//! Flawed drivers, for tests. Each is a change to the source of a shader, with the effect that such
//! a driver has. So the probe must find it in real results, and a kernel that runs anyway is wrong.

use gradloom_codegen::Assumption;

const NAMES: [(&str, Assumption); 11] = [
    ("integers", Assumption::Integers),
    ("rounding", Assumption::Rounding),
    ("guards", Assumption::Guards),
    ("nan", Assumption::NonFinite),
    ("fma", Assumption::FusedFma),
    ("exp", Assumption::ExpOfNan),
    ("loops", Assumption::LongLoops),
    ("f16", Assumption::F16),
    ("subgroup-order", Assumption::SubgroupOrder),
    ("subgroup-size", Assumption::SubgroupSize),
    ("matrices", Assumption::Matrices),
];
const HIDDEN_ZERO: &str = "var<private> hidden_zero: u32;";

pub(super) fn named(name: &str) -> Result<Assumption, String> {
    let found = NAMES.iter().find(|(own, _)| *own == name).map(|&(_, flaw)| flaw);
    found.ok_or_else(|| format!("the flaws are {}", NAMES.map(|(name, _)| name).join(", ")))
}

/// `wgsl` as a driver understands it on which `broken` does not hold.
pub(super) fn inject(broken: Assumption, wgsl: &str) -> String {
    match broken {
        Assumption::Integers => {
            calls(wgsl, "signed_divide", &|x| format!("(signed_divide({}, {}) + 1)", x[0], x[1]))
        }
        Assumption::Rounding => {
            calls(wgsl, "settled", &|x| format!("settled(({}) * 1.0000001)", x[0]))
        }
        // The real driver then folds what it can.
        Assumption::Guards => wgsl.replace("grid.z - 1u", "0u"),
        // Fast math lets a compiler answer these without looking.
        Assumption::NonFinite => {
            calls(&calls(wgsl, "is_nan", &|_| "false".into()), "is_finite", &|_| "true".into())
        }
        // The factor of one keeps the real driver from fusing it again.
        Assumption::FusedFma => {
            let apart = |x: &[String]| {
                format!("(({}) * ({}) * f32(hidden_zero + 1u) + ({}))", x[0], x[1], x[2])
            };
            let declaration = if wgsl.contains(HIDDEN_ZERO) { "" } else { HIDDEN_ZERO };
            calls(wgsl, "fma", &apart) + declaration
        }
        // The comparison fails only for a NaN, which `saturate` makes a number.
        Assumption::ExpOfNan => calls(wgsl, "exp", &|x| {
            format!("select(saturate({x}), exp({x}), abs({x}) >= saturate({x}))", x = x[0])
        }),
        Assumption::LongLoops => calls(wgsl, "for ", &|x| {
            let header = x.join(", ");
            let (start, rest) = header.split_once(';').expect("a loop has a condition");
            let counter = start.split_whitespace().nth(1).expect("it declares its counter");
            let limit = format!("{counter} != 65535u &&");
            format!("for ({start}; {} {rest})", if start.ends_with("= 0u") { &limit } else { "" })
        }),
        Assumption::F16 => ["f16", "vec4<f16>"].into_iter().fold(wgsl.into(), |wgsl, name| {
            calls(&wgsl, name, &|x| format!("(-{name}({}))", x.join(", ")))
        }),
        Assumption::SubgroupOrder => calls(wgsl, "subgroupShuffleXor", &|x| {
            format!("subgroupShuffleXor({}, {} ^ 1u)", x[0], x[1])
        }),
        // Subgroups of four, for which no matrix kernel is laid out.
        Assumption::SubgroupSize => {
            let near = |x: &[String]| format!("subgroupShuffleXor({}, {} % 4u)", x[0], x[1]);
            let wgsl = calls(&inject(Assumption::Matrices, wgsl), "subgroupShuffleXor", &near);
            calls(&wgsl, "subgroupAdd", &|_| "4u".into())
        }
        Assumption::Matrices => wgsl.replace("coopLoadT", "coopLoad"),
    }
}

/// Replaces each call of `name` by what `new` makes of its arguments.
fn calls(wgsl: &str, name: &str, new: &dyn Fn(&[String]) -> String) -> String {
    let opening = format!("{name}(");
    let mut changed = String::new();
    let mut rest = wgsl;
    while let Some((before, after)) = rest.split_once(&opening) {
        changed += before;
        if changed.ends_with("fn ") || changed.ends_with(|c: char| c.is_alphanumeric() || c == '_')
        {
            changed += &opening;
            rest = after;
            continue;
        }
        let (arguments, after) = arguments(after);
        changed += &new(&Vec::from_iter(arguments.iter().map(|own| calls(own, name, new))));
        rest = after;
    }
    changed + rest
}

/// The arguments with which `text` starts, and what follows their closing parenthesis.
fn arguments(text: &str) -> (Vec<&str>, &str) {
    let mut arguments = Vec::new();
    let (mut start, mut depth) = (0, 0);
    for (at, character) in text.char_indices() {
        match (character, depth) {
            (')', 0) => {
                arguments.push(text[start..at].trim());
                return (arguments, &text[at + 1..]);
            }
            (',', 0) => {
                arguments.push(text[start..at].trim());
                start = at + 1;
            }
            ('(', _) => depth += 1,
            (')', _) => depth -= 1,
            _ => {}
        }
    }
    unreachable!("a shader's parentheses are balanced")
}
