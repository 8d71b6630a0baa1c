//! Reading what version 1 of saved graphs wrote in another way.
//!
//! It had no nodes with several results, so each result of a composite was an op of its own. Such
//! a line becomes the composite and that one result. Simplifying merges the composites again.
//!
//! It also had only one quantised format, which had an op of its own.

use super::fields::Fields;
use crate::Type;

/// Each such op, with its composite and its position among the results.
const SINGLE_RESULTS: [(&str, &str, usize); 7] = [
    ("attention", "attention", 0),
    ("attention_statistics", "attention", 1),
    ("attention_query_gradient", "attention_gradients", 0),
    ("attention_key_gradient", "attention_gradients", 1),
    ("attention_value_gradient", "attention_gradients", 2),
    ("delta_rule", "delta_rule", 0),
    ("delta_rule_state", "delta_rule", 1),
];

/// If a line has such an op, makes it the composite's line, and gives the result's position and
/// type.
pub(super) fn take_result(line: &mut Fields<'_>) -> Option<(usize, Type)> {
    let &(_, composite, index) = SINGLE_RESULTS.iter().find(|(name, ..)| *name == line.name)?;
    if line.ty == Type::of_results() {
        return None;
    }
    line.name = composite;
    Some((index, std::mem::replace(&mut line.ty, Type::of_results())))
}

/// If a line has the product with that format, makes it the line of the product with any.
pub(super) fn name_format(line: &mut Fields<'_>) {
    if line.name == "linear_int4" {
        line.name = "linear_quantised";
        line.imply("bits", "4");
        line.imply("offset", "zero");
    }
}
