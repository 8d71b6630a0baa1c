//! Stacks of matrices that are larger than one buffer.
//!
//! A kernel reads one page of the stack in place. So each page gets a product of its own, for which
//! the other pages' experts are out of range, and each token keeps its own page's result.

use super::blocks::groups_of;
use super::in_place::gathered_matrices;
use super::{Gathered, Labelled};
use crate::cut::Pages;
use crate::rewrite::rebuilt;
use gradloom_ir::{Compare, Expr, Graph, Numerics, Op, Span};

/// The graph with a product for each page, for stacks of more than `limit` bytes, if it has any.
pub(crate) fn by_page(graph: &Graph, numerics: Numerics, limit: usize) -> Option<Graph> {
    let (graph, _) = rebuilt(graph, |id, values| {
        let node = &graph[id];
        let Op::Dot(dot) = &node.op else { return None };
        let is_gathered = |side| gathered_matrices(graph, node, side).is_some();
        let side = (0..2).find(|&side| dot.bands.is_empty() && is_gathered(side))?;
        let args = Vec::from_iter(node.args.iter().map(|arg| values[arg.index()]));
        let operands = Labelled::operands(dot, &args);
        let may_reorder = super::may_reorder(node, numerics);
        let gathered = Gathered::new(&operands[side])?;
        product(&operands[1 - side], &gathered, &dot.result(), may_reorder, limit)
    })?;
    Some(graph)
}

fn product<'b>(
    x: &Labelled<'b>,
    gathered: &Gathered<'b>,
    result: &[usize],
    may_reorder: bool,
    limit: usize,
) -> Option<Expr<'b>> {
    let Gathered { lookup, matrices, tokens, .. } = gathered;
    let pages = Pages::ranges(&lookup.table.ty(), limit);
    let has_whole_experts =
        lookup.axis == 0 && pages.iter().all(|page| page.len().is_multiple_of(lookup.slice()));
    // The results of a token's experts may be summed, and then so are the pages'.
    let is_summed = !tokens.summed(result).is_empty();
    if pages.len() < 2 || !has_whole_experts || (is_summed && !may_reorder) {
        return None;
    }
    let experts = groups_of(lookup.ids, lookup.experts());
    let mut whole: Option<Expr<'b>> = None;
    for page in pages {
        let span = Span::new(page.start / lookup.slice(), page.len() / lookup.slice());
        let is_earlier = experts.compare(Compare::Lt, experts.like(span.start as f64));
        // A negative id would count from the end.
        let own = is_earlier.select(experts.like(span.length as f64), experts - span.start as f64);
        let chosen = gathered.read(lookup.table.slice(0, span), own, &matrices.value.shape());
        let part = x.dot(&Labelled { value: chosen, labels: matrices.labels.clone() }, result);
        whole = Some(match whole {
            None => part,
            Some(earlier) if is_summed => earlier + part,
            Some(earlier) => {
                let value = is_earlier.reshape(&tokens.shape);
                let mask = Labelled { value, labels: tokens.labels.clone() }.arranged(result);
                mask.broadcast(&part.shape()).select(earlier, part)
            }
        });
    }
    whole
}
