//! Attention and its gradients in one form, so that one kernel computes them all.
//!
//! Each resident row of the result is a weighted sum of the streamed rows of one operand:
//!
//! | Result | Resident rows | `scores` | `cotangents` | Weights | `summed` |
//! |---|---|---|---|---|---|
//! | O | queries | Q Kᵀ | | P | V |
//! | statistics | queries | Q Kᵀ | | | |
//! | dQ | queries | Q Kᵀ | dO Vᵀ | dS | K |
//! | dK | keys | K Qᵀ | V dOᵀ | dSᵀ | Q |
//! | dV | keys | K Qᵀ | | Pᵀ | dO |
//!
//! P is the softmax of the scores, and dO is the cotangent of O. Then `dP = dO Vᵀ`, and
//! `dS = scale * P * (dP - overlap)`, where the overlap is that of [`Saved`].
//!
//! A region may hold two rows of the table that share their scores: O with the statistics, or dK
//! with dV.

use super::operand::Operand;
use crate::Refusal;
use crate::kernel::require;
use crate::shader::Length;
use crate::work::Work;
use gradloom_ir::{Attention, AttentionPart, Formula, Graph, Id};
use std::fmt;

/// A query's statistics are its greatest score, and one over its sum of exponentials.
const STATISTICS_WIDTH: usize = 2;

/// The operands of the product `resident * streamedᵀ`, which sums over features.
#[derive(Clone, Copy)]
pub struct Factors {
    pub resident: Operand,
    pub streamed: Operand,
}

/// What a gradient knows beforehand of each query.
#[derive(Clone, Copy)]
pub struct Saved {
    pub statistics: Operand,
    /// The dot of the query's rows of O and dO, which FlashAttention calls D.
    pub overlap: Operand,
}

/// One row of the module's table.
pub struct Problem {
    /// The node of attention in the region.
    pub anchor: Id,
    /// The region's outputs that follow from it.
    pub outputs: Vec<Id>,
    pub attention: Attention,
    part: AttentionPart,
    /// What refusals call it.
    pub name: &'static str,
    pub batch: Length,
    pub key_width: usize,
    pub value_width: usize,
    pub scores: Factors,
    /// The factors of dP, if the weights depend on it.
    pub cotangents: Option<Factors>,
    /// What is weighted and summed. The statistics have nothing.
    pub summed: Option<Operand>,
    pub bias: Option<Operand>,
    pub mask: Option<Operand>,
    /// Only a gradient has this.
    pub saved: Option<Saved>,
}

impl Problem {
    /// The problem of a region that has one.
    pub fn of(work: &Work<'_>) -> Result<Problem, Refusal> {
        let mut all = Problem::all(work)?;
        require!(all.len() == 1, "it computes one part of attention, and got {}", all.len());
        Ok(all.remove(0))
    }

    /// The region's one or two problems. The first has all the factors that the second needs.
    pub fn all(work: &Work<'_>) -> Result<Vec<Problem>, Refusal> {
        let graph = &work.graph;
        let anchors = graph.iter().filter(|(_, node)| Formula::of(graph, node) != Formula::Map);
        let mut all: Vec<Problem> =
            anchors.map(|(anchor, _)| Problem::at(work, anchor)).collect::<Result<_, _>>()?;
        require!(!all.is_empty(), "the region is only a map");
        all.sort_by_key(|problem| problem.part);
        if let [first, second] = &all[..] {
            require!(
                !first.outputs.iter().any(|output| second.outputs.contains(output)),
                "it cannot combine {} with {}",
                first.name,
                second.name
            );
        }
        Ok(all)
    }

    fn at(work: &Work<'_>, anchor: Id) -> Result<Problem, Refusal> {
        let node = &work.graph[anchor];
        let name = work.graph.name_of(node);
        let found = work.graph.as_attention(node);
        let Some((attention, part)) = found.filter(|(_, part)| *part != AttentionPart::Tangent)
        else {
            let reason = format!("it needs attention or a gradient of it, and got {name}");
            return Err(Refusal::Unsupported(reason));
        };
        let args = &work.graph.owner(node).args;
        let args: Vec<Operand> = args.iter().map(|&id| Operand::of(work, id)).collect();
        let (attention_args, gradient_args) = args.split_at(attention.arity());
        let [query, key, value] = [0, 1, 2].map(|position| attention_args[position]);
        let (saved, output_cotangent) = match *gradient_args {
            [statistics, cotangent, overlap] => {
                (Some(Saved { statistics, overlap }), Some(cotangent))
            }
            _ => (None, None),
        };

        let scores = match part {
            AttentionPart::Key | AttentionPart::Value => Factors { resident: key, streamed: query },
            _ => Factors { resident: query, streamed: key },
        };
        let cotangents = output_cotangent.and_then(|cotangent| match part {
            AttentionPart::Query => Some(Factors { resident: cotangent, streamed: value }),
            AttentionPart::Key => Some(Factors { resident: value, streamed: cotangent }),
            _ => None,
        });
        let summed = match part {
            AttentionPart::Output => Some(value),
            AttentionPart::Query => Some(key),
            AttentionPart::Key => Some(query),
            AttentionPart::Value => output_cotangent,
            AttentionPart::Statistics | AttentionPart::Tangent => None,
        };
        Ok(Problem {
            anchor,
            outputs: outputs_from(&work.graph, anchor),
            part,
            name,
            batch: work
                .inner_length("batches", node.ty.shape[..node.ty.rank() - 2].iter().copied()),
            key_width: key.width,
            value_width: value.width,
            scores,
            cotangents,
            summed,
            bias: attention.bias.then(|| attention_args[3].over(key)),
            mask: attention.mask.then(|| attention_args[attention.arity() - 1].over(key)),
            saved,
            attention: attention.clone(),
        })
    }

    /// The factors of each product that the weights depend on: the scores, and then any cotangents.
    pub fn factors(&self) -> impl Iterator<Item = Factors> {
        [self.scores].into_iter().chain(self.cotangents)
    }

    pub fn resident_rows(&self) -> Length {
        self.scores.resident.rows
    }

    pub fn streamed_rows(&self) -> Length {
        self.scores.streamed.rows
    }

    pub fn result_width(&self) -> usize {
        self.summed.map_or(STATISTICS_WIDTH, |summed| summed.width)
    }

    pub fn queries_are_resident(&self) -> bool {
        !matches!(self.part, AttentionPart::Key | AttentionPart::Value)
    }

    /// Whether the weights come from saved statistics, and not from an online softmax.
    pub fn is_gradient(&self) -> bool {
        self.saved.is_some()
    }
}

/// The outputs of a region that depend on `anchor`.
fn outputs_from(region: &Graph, anchor: Id) -> Vec<Id> {
    let mut depends: Vec<bool> = Vec::with_capacity(region.nodes.len());
    for (id, node) in region.iter() {
        depends.push(id == anchor || node.args.iter().any(|arg| depends[arg.index()]));
    }
    region.outputs.iter().map(|output| output.value).filter(|id| depends[id.index()]).collect()
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let batch = self.batch.get();
        let resident = self.resident_rows().get();
        let streamed = self.streamed_rows().get();
        match self.queries_are_resident() {
            true => write!(f, "{batch} x {resident} queries over {streamed} keys"),
            false => write!(f, "{batch} x {resident} keys over {streamed} queries"),
        }
    }
}
