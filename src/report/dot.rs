//! A plan in Graphviz's language.

use crate::{Plan, Processor};
use gradloom_ir::{Id, Op};
use indexmap::IndexSet;
use std::collections::HashMap;

impl Plan {
    /// The kernels and the values that flow between them, as a graph for Graphviz's `dot`.
    pub fn to_dot(&self) -> String {
        let mut lines = IndexSet::from(["node [fontname=\"sans-serif\"]".to_string()]);
        let mut makers: HashMap<Id, usize> = HashMap::new();
        for (step, kernel) in self.kernels.iter().enumerate() {
            let colour = if kernel.processor() == Processor::Gpu { "#dbe9fb" } else { "#fdebd0" };
            let text = [format!("{step}: {}", kernel.name()), kernel.link().into()];
            let text = label(&[&text[..], &self.within(step)].concat().join("\n"));
            lines.insert(format!(
                "k{step} [shape=box, style=filled, fillcolor=\"{colour}\", label={text}]"
            ));
            for id in self.schedule.reads(step, &kernel.region) {
                let node = &self.graph[id];
                let leaf = if matches!(node.op, Op::Page { .. }) { node.args[0] } else { id };
                match (makers.get(&id), &self.graph[leaf].op) {
                    (Some(maker), _) => lines.extend([format!("k{maker} -> k{step}")]),
                    (None, op @ (Op::Input(name, ty) | Op::Parameter(name, ty))) => {
                        let leaf = leaf.index();
                        let text = label(&format!("{} {name}\n{ty}", op.name()));
                        lines.extend([
                            format!("v{leaf} [label={text}]"),
                            format!("v{leaf} -> k{step}"),
                        ]);
                    }
                    (None, _) => {}
                }
            }
            makers.extend(self.schedule.writes(step, &kernel.region).map(|id| (id, step)));
        }
        for (number, (port, pages)) in self.memory.ports.iter().enumerate() {
            lines.insert(format!("p{number} [label={}]", label(&port.to_string())));
            lines.extend(
                pages.iter().filter_map(|id| Some(format!("k{} -> p{number}", makers.get(id)?))),
            );
        }
        format!("digraph plan {{\n  {}\n}}\n", Vec::from_iter(lines).join("\n  "))
    }
}

/// Graphviz gives a meaning to backslashes and to HTML's entities, even in quotes.
fn label(text: &str) -> String {
    let escaped =
        text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace(char::is_control, " "))
}
