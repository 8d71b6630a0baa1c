//! Applying the rules until they find nothing new.
//!
//! Every limit counts work, never time, so the result is the same on every machine.

use super::language::{Forms, History};
use super::pattern::{Bindings, Pattern};
use super::rules::{Found, RULES};
use egg::Id;
use gradloom_ir::{Composite, Context, Graph, Op, Type};
use smallvec::SmallVec;
use std::collections::HashSet;
use std::sync::LazyLock;

/// The most sweeps. Each runs from the inputs to the outputs, so it follows a chain of any length.
const SWEEPS: usize = 6;
/// The most forms for each node of the input.
const GROWTH: usize = 16;
/// A class with this many forms gains no more.
const CLASS_FORMS: usize = 64;

static PATTERNS: LazyLock<Vec<Pattern>> =
    LazyLock::new(|| RULES.iter().map(|rule| Pattern::parse(rule.pattern)).collect());

pub(super) fn saturate(forms: &mut Forms) {
    let budget = GROWTH * forms.count() + CLASS_FORMS;
    let mut tried = HashSet::new();
    for _ in 0..SWEEPS {
        let mut changed = false;
        // New forms go to the end, where the same sweep reaches them.
        for class in (0..).map(Id::from) {
            if usize::from(class) == forms.count() || forms.count() > budget {
                break;
            }
            if forms.first(class) != class || !forms.facts(class).ty.dtype.is_float() {
                continue;
            }
            let numerics = forms.term(class).posture.numerics();
            let dtype = forms.facts(class).ty.dtype;
            let mut ops = op_names(forms, class);
            for (rule, pattern) in PATTERNS.iter().enumerate() {
                if !ops.iter().any(|op| pattern.may_start_at(op))
                    || !numerics.admits(RULES[rule].fidelity.error(dtype))
                {
                    continue;
                }
                for bindings in pattern.search(forms, class) {
                    let key = (rule, bindings.path.clone(), bindings.values.clone());
                    if forms.facts(class).forms.len() < CLASS_FORMS && tried.insert(key) {
                        changed |= apply(forms, rule, class, &bindings).unwrap_or(false);
                        ops = op_names(forms, class);
                    }
                }
            }
        }
        forms.egraph.rebuild();
        if !changed {
            break;
        }
    }
}

fn op_names(forms: &Forms, class: Id) -> SmallVec<[&'static str; 4]> {
    forms.facts(class).forms.iter().map(|&form| forms.term(form).op.name()).collect()
}

/// Builds a rule's right-hand side, unless it declines, and says whether that was news to `class`.
fn apply(forms: &mut Forms, rule: usize, class: Id, bindings: &Bindings) -> Option<bool> {
    let mut classes: Vec<Id> = bindings.values.iter().map(|&(_, id)| id).collect();
    let types: Vec<Type> = classes.iter().map(|&id| forms.facts(id).ty.clone()).collect();
    let replacement = Graph::function(&types, |_, values| {
        Vec::from_iter((RULES[rule].build)(&Found {
            forms,
            bindings,
            values,
            ty: &forms.facts(class).ty,
        }))
    });
    // A form whose operands break a limit of the IR, such as the one on rank, is no candidate.
    let replacement = replacement.ok()?;
    let result = replacement.outputs.first()?.value;

    let rules =
        bindings.path.iter().fold(1 << rule, |rules, &form| rules | forms.history(form).rules);
    let context = forms.history(class).context.clone();
    // A product that takes in a bias or a scale still comes from the product's place.
    let is_product = |op: &Op| matches!(op, Op::Dot(_) | Op::Composite(Composite::Dense(..)));
    let product = bindings.path.iter().find(|&&form| is_product(&forms.term(form).op));
    let product = product.map(|&form| forms.history(form).context.origin.clone());
    for (id, node) in replacement.iter().skip(types.len()) {
        let origin = product.as_ref().filter(|_| is_product(&node.op)).unwrap_or(&context.origin);
        let context = Context { origin: origin.clone(), ..context };
        let history = History { context, rules: if id == result { rules } else { 0 } };
        classes.push(forms.add(node, |_, arg| classes[arg.index()], history));
    }
    Some(forms.egraph.union(class, classes[result.index()]))
}
