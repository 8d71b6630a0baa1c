//! A plan as text and as JSON.

use crate::plan::Block;
use crate::{Kernel, Plan};
use gradloom_ir::Origin;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};
use std::fmt;

/// What comes before a kernel for each loop or branch that holds it.
const INDENT: &str = "| ";

impl Plan {
    /// The plan as a JSON object. Each of its `kernels` has a `backend`, a `kernel`, a list
    /// `declined` and a list `alternatives`. So has each of its `prepared_kernels`. One in a loop
    /// or a branch has a list `within`, the outermost first.
    pub fn to_json(&self) -> String {
        format!("{:#}", self.json())
    }

    pub(super) fn json(&self) -> Value {
        let kernel = |kernel: &Kernel| {
            let declined = kernel
                .declined()
                .iter()
                .map(|link| json!({"link": link.link(), "reason": link.reason()}));
            let alternatives = kernel.region.verdicts.iter().map(|verdict| {
                json!({
                    "rule": verdict.rule,
                    "chosen": verdict.is_made,
                    "nanoseconds_with": verdict.with,
                    "nanoseconds_without": verdict.without,
                })
            });
            json!({
                "kernel": kernel.name(),
                "backend": kernel.processor().to_string(),
                "link": kernel.link(),
                "dispatches": kernel.dispatches(),
                "declined": Vec::from_iter(declined),
                "alternatives": Vec::from_iter(alternatives),
            })
        };
        let rules = self.fired.iter().map(|(rule, count)| json!({"rule": rule, "count": count}));
        let scheduled = |(step, own): (usize, &Kernel)| {
            let mut entry = kernel(own);
            if let within @ [_, ..] = &self.within(step)[..] {
                entry["within"] = json!(within);
            }
            entry
        };
        json!({
            "numerics": self.numerics.to_string(),
            "peak_bytes": self.peak_bytes(),
            "rules": Vec::from_iter(rules),
            "kernels": Vec::from_iter(self.kernels.iter().enumerate().map(scheduled)),
            "prepared_kernels": Vec::from_iter(self.prepared_kernels().iter().map(kernel)),
        })
    }

    /// The loops and branches that hold a kernel, the outermost first.
    pub(super) fn within(&self, step: usize) -> Vec<String> {
        let mut blocks =
            Vec::from_iter(self.schedule.around(step).map(|own| own.head.passes.to_string()));
        blocks.reverse();
        blocks
    }
}

impl Kernel {
    /// What equal kernels, such as those of repeated layers, have in common.
    pub(super) fn identity(&self) -> String {
        format!("{}\n{}", self.link(), self.region.graph)
    }

    /// The places that its ops come from: that of its main op first, and those of views last.
    pub(super) fn origins(&self) -> Vec<&Origin> {
        let graph = &self.region.graph;
        let computed = graph.nodes.iter().filter(|node| !node.op.is_stored());
        let (views, work): (Vec<_>, Vec<_>) =
            computed.partition(|node| node.op.is_view() || node.args.is_empty());
        let nodes = graph.anchor().map(|(_, node)| node).into_iter().chain(work).chain(views);
        nodes.map(|node| &node.origin).filter(|origin| **origin != Origin::Unknown).collect()
    }

    /// The same as text, with each place once.
    pub(super) fn sources(&self) -> Vec<String> {
        let sources = self.origins().into_iter().map(Origin::to_string);
        Vec::from_iter(IndexSet::<String>::from_iter(sources))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on_gpu = self.kernels.iter().filter(|kernel| kernel.is_on_gpu()).count();
        let count = self.kernels.len();
        let peak = bytes(self.peak_bytes());
        writeln!(
            f,
            "kernels: {count}, {on_gpu} on the GPU\nnumerics: {}\npeak memory: {peak}",
            self.numerics
        )?;
        if let count @ 1.. = self.prepared_kernels().len() {
            writeln!(f, "prepared once: {count} kernels, which keep {}", bytes(self.kept_bytes()))?;
        }
        if !self.fired.is_empty() {
            let rules: Vec<String> =
                self.fired.iter().map(|(rule, count)| format!("{rule} x{count}")).collect();
            writeln!(f, "rules: {}", rules.join(", "))?;
        }
        self.unused_shaders.iter().try_for_each(|declined| writeln!(f, "{declined}"))?;
        // Most kernels are declined for the same few reasons, so those are footnotes.
        let mut notes: IndexMap<String, usize> = IndexMap::new();
        let width = self.all_kernels().map(|kernel| kernel.link().len() + 2).fold(18, usize::max);
        let steps = self.prepared_kernels().iter().map(|_| None).chain((0..count).map(Some));
        for (step, kernel) in steps.zip(self.all_kernels()) {
            let blocks =
                Vec::from_iter(step.into_iter().flat_map(|step| self.schedule.around(step)));
            for (depth, Block { head, steps, .. }) in blocks.iter().rev().enumerate() {
                if step == Some(steps.start) {
                    write!(
                        f,
                        "\n      {}{}, from {}:",
                        INDENT.repeat(depth),
                        head.passes,
                        head.origin
                    )?;
                }
            }
            let step = step.map_or("once".into(), |step| step.to_string());
            let indent = INDENT.repeat(blocks.len());
            write!(f, "\n{step:>4}  {indent}{:width$}{}", kernel.link(), kernel.name())?;
            if kernel.dispatches() > 1 {
                write!(f, " ({} dispatches)", kernel.dispatches())?;
            }
            for declined in kernel.declined() {
                let next = notes.len() + 1;
                write!(f, " [{}]", notes.entry(declined.to_string()).or_insert(next))?;
            }
        }
        if !notes.is_empty() {
            write!(f, "\n\ndeclined by")?;
        }
        notes.iter().try_for_each(|(note, number)| write!(f, "\n  [{number}] {note}"))
    }
}

pub(super) fn bytes(count: usize) -> String {
    match [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|(_, shift)| count >> shift > 0)
    {
        Some((unit, shift)) => format!("{:.1} {unit}", count as f64 / f64::from(1 << shift)),
        None => format!("{count} B"),
    }
}
