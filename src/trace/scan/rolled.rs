//! The scans that have become loops, and the way back.
//!
//! A closure may keep values of its steps, and nothing shows that until one is used. So the unrolled
//! steps stay in the trace as dead nodes, and such a use puts them back in the loop's place.

use gradloom_ir::{Builder, Expr, Id, Op, Origin};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const TOO_LONG: &str = "a value from inside a scan is used outside its step, and unrolled steps \
                        would pass the limit on nodes; make the value a result";

/// What a trace knows of its scans.
#[derive(Default)]
pub struct Scans {
    /// In order. Those within the steps of another are listed there.
    rolled: RefCell<Vec<Rolled>>,
    /// Those that have been unrolled again, each with the first node after that.
    unrolled: RefCell<Vec<(Rolled, Id)>>,
    /// The node that takes the place of each result of those.
    replacements: RefCell<BTreeMap<Id, Id>>,
    /// The nodes of every scan's loop.
    loops: RefCell<BTreeSet<Id>>,
    /// How often nodes have been dropped.
    epoch: Cell<u32>,
    /// The epochs at whose end nodes were dropped, each with the first of those. Both ascend, as a
    /// later cut further back stands for the earlier one too.
    cuts: RefCell<Vec<(u32, Id)>>,
}

/// A scan that is a loop.
struct Rolled {
    steps: Range<Id>,
    origin: Origin,
    /// The unrolled form of each result, unless steps have been dropped.
    results: Option<BTreeMap<Id, Id>>,
    inner: Vec<Rolled>,
}

impl Scans {
    pub fn epoch(&self) -> u32 {
        self.epoch.get()
    }

    /// Notes that the loop after `steps` has taken their place.
    pub fn add(&self, builder: &Builder, steps: Range<Id>, results: Option<BTreeMap<Id, Id>>) {
        let graph = builder.graph();
        let later = (steps.end.index()..graph.nodes.len()).map(Id::new);
        self.loops.borrow_mut().extend(later.filter(|&id| matches!(graph[id].op, Op::Control(_))));
        let mut rolled = self.rolled.borrow_mut();
        let outside = rolled.partition_point(|own| own.steps.start < steps.start);
        let inner = rolled.split_off(outside);
        rolled.push(Rolled { steps, origin: builder.context().origin, results, inner });
    }

    /// Drops the nodes from `start` on.
    pub fn cut(&self, builder: &Builder, start: Id) {
        builder.truncate(start);
        let mut rolled = self.rolled.borrow_mut();
        let kept = rolled.partition_point(|own| own.steps.start < start);
        rolled.truncate(kept);
        self.unrolled.borrow_mut().retain(|(own, _)| own.steps.start < start);
        self.replacements.borrow_mut().split_off(&start);
        self.loops.borrow_mut().split_off(&start);
        let mut cuts = self.cuts.borrow_mut();
        cuts.retain(|&(_, first)| first < start);
        cuts.push((self.epoch.get(), start));
        self.epoch.set(self.epoch.get().saturating_add(1));
    }

    /// The node that had `id` in `epoch`. If that has been dropped, the trace fails.
    pub fn find<'b>(&self, builder: &'b Builder, id: Id, epoch: u32) -> Expr<'b> {
        match self.cuts.borrow().iter().find(|&&(last, _)| last >= epoch) {
            Some(&(_, first)) if id >= first => builder.fail(TOO_LONG.into()),
            _ => builder.expr(id),
        }
    }

    /// The node to use for `x`, after unrolling any scan that `x` is from.
    pub fn resolve<'b>(&self, mut x: Expr<'b>) -> Expr<'b> {
        let builder = x.builder;
        let mut rolled = self.rolled.borrow_mut();
        loop {
            while let Some(&replacement) = self.replacements.borrow().get(&x.id) {
                x.id = replacement;
            }
            let position = rolled.partition_point(|own| own.steps.end <= x.id);
            let is_inside = rolled.get(position).is_some_and(|own| own.steps.contains(&x.id));
            if !is_inside || matches!(x.op(), Op::Input(..) | Op::Parameter(..)) {
                return x;
            }
            let Some(results) = rolled[position].results.take() else {
                return builder.fail(TOO_LONG.into());
            };
            builder.replace_uses(&results);
            self.replacements.borrow_mut().extend(results);
            let mut scan = rolled.remove(position);
            rolled.splice(position..position, scan.inner.drain(..));
            self.unrolled.borrow_mut().push((scan, builder.next_id()));
        }
    }

    /// Unrolls each scan that `x` depends on, if its steps are all there, and gives the node for `x`.
    pub fn unroll_behind<'b>(&self, mut x: Expr<'b>) -> Expr<'b> {
        // A round uncovers the scans within those that it unrolls.
        loop {
            let steps = self.steps_behind(x);
            if steps.is_empty() {
                return x;
            }
            steps.into_iter().for_each(|id| _ = self.resolve(x.builder.expr(id)));
            x = self.resolve(x);
        }
    }

    /// A computed node among the steps of each such scan.
    fn steps_behind(&self, x: Expr<'_>) -> Vec<Id> {
        let rolled = self.rolled.borrow();
        let Some(first) = rolled.first().map(|scan| scan.steps.start) else { return Vec::new() };
        let graph = x.builder.graph();
        let mut seen = BTreeSet::new();
        let mut pending = vec![x.id];
        while let Some(id) = pending.pop() {
            if id >= first && seen.insert(id) {
                pending.extend(&graph[id].args);
            }
        }
        let is_reached =
            |scan: &&Rolled| scan.results.iter().flatten().any(|(own, _)| seen.contains(own));
        let computed = |Rolled { steps, .. }: &Rolled| {
            let mut ids = (steps.start.index()..steps.end.index()).map(Id::new);
            ids.find(|&id| !graph[id].op.is_stored())
        };
        rolled.iter().filter(is_reached).filter_map(computed).collect()
    }

    /// A derivative that was taken through a scan while it was a loop reads none of its unrolled
    /// steps. So a second one, by a value of those, would miss its effect.
    pub fn check_sources(&self, sources: &[Expr<'_>], results: &[Expr<'_>]) -> Result<(), String> {
        for (scan, unrolled_at) in &*self.unrolled.borrow() {
            let is_inside = |x: &&Expr<'_>| scan.steps.contains(&x.id) && !x.op().is_stored();
            let Some(source) = sources.iter().find(is_inside) else { continue };
            let graph = source.builder.graph();
            let mut seen = BTreeSet::new();
            let mut pending = Vec::from_iter(results.iter().map(|result| result.id));
            while let Some(id) = pending.pop() {
                if id < scan.steps.end || !seen.insert(id) {
                    continue;
                }
                let node = &graph[id];
                let is_derived = matches!(node.op, Op::Control(_))
                    && node.origin == scan.origin
                    && !self.loops.borrow().contains(&id);
                require!(
                    !is_derived || id >= *unrolled_at,
                    "a value from inside the scan at {} is first used after a derivative was taken \
                     through that scan; use it before, as by `watch`",
                    scan.origin
                );
                pending.extend(&node.args);
            }
        }
        Ok(())
    }
}
