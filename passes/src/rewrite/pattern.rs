//! The left-hand sides of rules.
//!
//! egg's own patterns would need each attribute and posture as an operand, and a rule for
//! commutativity. These look at op names, and leave attributes to the rule.
//!
//! | Pattern | Matches |
//! |---|---|
//! | `(name a b)` | the op of that name in the text form; `add` and `mul` in either order |
//! | `(name:x a b)` | the same, and calls it `x` |
//! | `?x` | any value, and the same one wherever `x` appears |
//! | `0.5`, `#c` | a fill of that number, up to rounding; a fill of any number, called `c` |
//! | `(scaled a c)` | `a` times the number `c`, or divided by its reciprocal |
//! | `(spread a)` | `a` under a broadcast if there is one, and otherwise `a` |
//! | `(or a b ..)` | any of them |
//! | `NAME` | the pattern of that name in the table of shorthands |

use super::language::{Forms, Posture, Term};
use super::rules::{SHORTHANDS, agrees};
use egg::Id;
use gradloom_ir::{Binary, DType, Elementwise, Op};
use smallvec::SmallVec;
use std::iter::{Peekable, once};

pub(super) enum Pattern {
    Value(&'static str),
    Number(&'static str),
    Literal(f64),
    Scaled(Box<[Pattern; 2]>),
    Spread(Box<Pattern>),
    Either(Vec<Pattern>),
    Op { name: &'static str, label: Option<&'static str>, args: Vec<Pattern> },
}

/// What one match has found.
#[derive(Clone, Default)]
pub(super) struct Bindings {
    /// A class for each variable, and a form for each label.
    pub values: Vec<(&'static str, Id)>,
    pub numbers: Vec<(&'static str, f64)>,
    /// Every form that the pattern went through.
    pub path: Vec<Id>,
}

impl Pattern {
    /// Reads a pattern from the table of rules. A mistake in one panics in every test.
    pub fn parse(text: &'static str) -> Pattern {
        let words = text.split_inclusive(['(', ')']).flat_map(|piece| {
            let (words, bracket) = piece.split_at(piece.trim_end_matches(['(', ')']).len());
            words.split_whitespace().chain(bracket.split_whitespace())
        });
        Pattern::read(&mut words.peekable())
    }

    fn read(words: &mut Peekable<impl Iterator<Item = &'static str>>) -> Pattern {
        let word = words.next().expect("a pattern's brackets balance");
        if word != "(" {
            return match (word.split_at(1), SHORTHANDS.iter().find(|(name, _)| *name == word)) {
                (("?", name), _) => Pattern::Value(name),
                (("#", name), _) => Pattern::Number(name),
                (_, Some((_, text))) => Pattern::parse(text),
                _ => {
                    Pattern::Literal(word.parse().expect("any other word in a pattern is a number"))
                }
            };
        }
        let head = words.next().expect("a bracket opens with a name");
        let mut args = Vec::new();
        while words.next_if_eq(&")").is_none() {
            args.push(Pattern::read(words));
        }
        match (head, head.split_once(':')) {
            ("or", _) => Pattern::Either(args),
            ("spread", _) => Pattern::Spread(args.remove(0).into()),
            ("scaled", _) => Pattern::Scaled([args.remove(0), args.remove(0)].into()),
            (_, Some((name, label))) => Pattern::Op { name, label: Some(label), args },
            (name, None) => Pattern::Op { name, label: None, args },
        }
    }

    /// Whether a match could start at a form with the op of this name. It is far quicker than a
    /// search.
    pub fn may_start_at(&self, op: &str) -> bool {
        match self {
            Pattern::Op { name, .. } => *name == op,
            Pattern::Scaled(_) => op == MUL.name() || op == DIV.name(),
            Pattern::Either(patterns) => patterns.iter().any(|pattern| pattern.may_start_at(op)),
            _ => true,
        }
    }

    /// Every way in which `class` matches, through arithmetic of its own posture only.
    pub fn search(&self, forms: &Forms, class: Id) -> Vec<Bindings> {
        Search { forms, posture: forms.term(forms.first(class)).posture }.class(
            self,
            class,
            &Bindings::default(),
        )
    }
}

struct Search<'f> {
    forms: &'f Forms,
    posture: Posture,
}

impl Search<'_> {
    fn class(&self, pattern: &Pattern, class: Id, so_far: &Bindings) -> Vec<Bindings> {
        let facts = self.forms.facts(class);
        match pattern {
            Pattern::Value(name) => self.bind(so_far.clone(), name, class).into_iter().collect(),
            Pattern::Number(_) | Pattern::Literal(_) => facts
                .uniform
                .and_then(|value| number(pattern, value.to_f64(), value.dtype(), so_far))
                .into_iter()
                .collect(),
            Pattern::Either(patterns) => {
                patterns.iter().flat_map(|pattern| self.class(pattern, class, so_far)).collect()
            }
            Pattern::Spread(inner) => {
                let term = self.forms.term(facts.forms[0]);
                self.class(
                    inner,
                    if matches!(term.op, Op::Broadcast(_)) { term.args[0] } else { class },
                    so_far,
                )
            }
            Pattern::Op { .. } | Pattern::Scaled(_) => {
                let mut found = Vec::new();
                for &form in &facts.forms {
                    let term = self.forms.term(form);
                    let before = found.len();
                    if term.posture == self.posture || term.op.is_view() {
                        self.form(pattern, form, so_far, &mut found);
                        found[before..].iter_mut().for_each(|bindings| bindings.path.push(form));
                    }
                }
                found
            }
        }
    }

    fn form(&self, pattern: &Pattern, form: Id, so_far: &Bindings, found: &mut Vec<Bindings>) {
        let term = self.forms.term(form);
        match pattern {
            Pattern::Op { name, label, args }
                if term.op.name() == *name && term.args.len() == args.len() =>
            {
                let start = label
                    .map_or(Some(so_far.clone()), |label| self.bind(so_far.clone(), label, form));
                let Some(start) = start else { return };
                for operands in orders(term) {
                    self.operands(args, &operands, &start, found);
                }
            }
            Pattern::Scaled(parts) if matches!(term.op, MUL | DIV) => {
                for operands in orders(term) {
                    let Some(value) = self.forms.facts(operands[1]).uniform else { continue };
                    let factor =
                        if term.op == DIV { value.to_f64().recip() } else { value.to_f64() };
                    if let Some(bindings) = number(&parts[1], factor, value.dtype(), so_far) {
                        found.extend(self.class(&parts[0], operands[0], &bindings));
                    }
                }
            }
            _ => {}
        }
    }

    /// Adds each way in which all of `classes` match their `patterns`.
    fn operands(
        &self,
        patterns: &[Pattern],
        classes: &[Id],
        so_far: &Bindings,
        found: &mut Vec<Bindings>,
    ) {
        let Some((first, rest)) = patterns.split_first() else {
            return found.push(so_far.clone());
        };
        for bindings in self.class(first, classes[0], so_far) {
            self.operands(rest, &classes[1..], &bindings, found);
        }
    }

    fn bind(&self, mut bindings: Bindings, name: &'static str, id: Id) -> Option<Bindings> {
        match bindings.values.iter().find(|(other, _)| *other == name) {
            Some(&(_, bound)) if self.forms.first(bound) != self.forms.first(id) => return None,
            Some(_) => {}
            None => bindings.values.push((name, id)),
        }
        Some(bindings)
    }
}

const ADD: Op = Op::Map(Elementwise::Binary(Binary::Add));
const MUL: Op = Op::Map(Elementwise::Binary(Binary::Mul));
const DIV: Op = Op::Map(Elementwise::Binary(Binary::Div));

/// The operands as they are, and swapped if that changes no bit.
fn orders(term: &Term) -> impl Iterator<Item = SmallVec<[Id; 3]>> {
    let args = &term.args[..];
    let commutes = matches!(term.op, ADD | MUL) && args[0] != args[1];
    let swapped = commutes.then(|| SmallVec::from_slice(&[args[1], args[0]]));
    once(SmallVec::from_slice(args)).chain(swapped)
}

fn number(pattern: &Pattern, value: f64, dtype: DType, so_far: &Bindings) -> Option<Bindings> {
    match *pattern {
        Pattern::Literal(wanted) => agrees(value, wanted, dtype).then(|| so_far.clone()),
        Pattern::Number(name) => Some(Bindings {
            numbers: [&so_far.numbers[..], &[(name, value)]].concat(),
            ..so_far.clone()
        }),
        _ => None,
    }
}
