//! A shader's source with its numbers taken out.

use crate::shader::{Kind, literal, wrapped};
use std::fmt::{self, Write};

/// It stands for a hole. WGSL allows it nowhere, not even in a comment.
const MARK: char = '\0';
/// The kinds of number that can be data, with the letter of each in a mark.
const KINDS: [(Kind, char); 3] = [(Kind::U32, 'u'), (Kind::I32, 'i'), (Kind::F32, 'f')];
/// The hexadecimal digits in a mark. All marks are equally long, as the printer gives a name to
/// whatever is too long, and that must not depend on the numbers.
const DIGITS: usize = 8;
/// The uniform buffer, as the source calls it.
pub(crate) const SIZES: &str = "sizes";

/// A number in a shader. It prints as the mark that [`Pattern::new`] reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hole {
    pub kind: Kind,
    pub bits: u32,
    /// Whether it is expected to differ in other shapes.
    pub varies: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    /// The comment at the head, which tells of one shape.
    header: String,
    /// The rest of the source, with a mark and a kind's letter for each hole.
    pub(super) text: String,
    pub(super) holes: Vec<Hole>,
    /// The binding of the uniform buffer.
    binding: usize,
}

/// What a shader has in each hole of its pattern: a literal's bits, or `None` for data.
pub(super) type Filling = Vec<Option<u32>>;

/// The uniform buffer's line in the source.
pub(crate) fn sizes_declaration(binding: usize, quads: usize) -> String {
    format!("@group(0) @binding({binding}) var<uniform> {SIZES}: array<vec4<u32>, {quads}>;")
}

impl Hole {
    /// Whether numbers of this kind can be data.
    pub fn takes(kind: Kind) -> bool {
        KINDS.iter().any(|&(own, _)| own == kind)
    }
}

impl fmt::Display for Hole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (_, letter) = KINDS.into_iter().find(|&(own, _)| own == self.kind).ok_or(fmt::Error)?;
        let letter = if self.varies { letter.to_ascii_uppercase() } else { letter };
        write!(f, "{MARK}{letter}{:0DIGITS$x}", self.bits)
    }
}

impl Pattern {
    /// From a source that has a printed [`Hole`] for each number.
    pub fn new(header: String, marked: &str, binding: usize) -> Pattern {
        let mut parts = marked.split(MARK);
        let mut text = String::from(parts.next().unwrap_or_default());
        let mut holes = Vec::new();
        for part in parts {
            let (mark, rest) = part.split_at(1 + DIGITS);
            let written = char::from(mark.as_bytes()[0]);
            let is_own = |&(_, letter): &(Kind, char)| letter.eq_ignore_ascii_case(&written);
            let (kind, letter) = KINDS.into_iter().find(is_own).expect("a hole wrote the mark");
            let bits = u32::from_str_radix(&mark[1..], 16).expect("a hole wrote the mark");
            holes.push(Hole { kind, bits, varies: written != letter });
            text.extend([MARK, letter]);
            text += rest;
        }
        Pattern { header, text, holes, binding }
    }

    /// The filling in which just the numbers that are expected to vary are data.
    pub fn expected(&self) -> Filling {
        self.holes.iter().map(|hole| (!hole.varies).then_some(hole.bits)).collect()
    }

    /// The source with this filling, and the words of its uniform buffer.
    ///
    /// It takes from `filling` only which holes are data. Every number is the pattern's own.
    pub fn fill(&self, filling: &[Option<u32>]) -> (String, Vec<u32>) {
        /// What WebGPU's default limit on a uniform binding holds, less a quad for a kernel in parts.
        const MOST_WORDS: usize = (64 << 10) / 4 - 4;

        let mut parts = self.text.split(MARK);
        let mut source = format!("{}\n\n{}", self.header, parts.next().unwrap_or_default());
        let mut words = Vec::new();
        for ((&Hole { kind, bits, .. }, own), part) in self.holes.iter().zip(filling).zip(parts) {
            let _ = if own.is_some() || words.len() == MOST_WORDS {
                match literal(kind, bits) {
                    negative if negative.starts_with('-') => write!(source, "({negative})"),
                    text => write!(source, "{text}"),
                }
            } else {
                let (quad, lane) = (words.len() / 4, ["x", "y", "z", "w"][words.len() % 4]);
                words.push(bits);
                match kind {
                    Kind::U32 => write!(source, "{SIZES}[{quad}].{lane}"),
                    _ => write!(source, "bitcast<{kind}>({SIZES}[{quad}].{lane})"),
                }
            };
            source += &part[1..];
        }
        if !words.is_empty() {
            // The elements of a uniform array lie 16 bytes apart.
            let quads = words.len().div_ceil(4);
            words.resize(4 * quads, 0);
            source += "\n\n";
            source += &sizes_declaration(self.binding, quads);
        }
        (wrapped(&source), words)
    }
}
