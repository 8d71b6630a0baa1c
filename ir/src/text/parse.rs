//! Reading the text form, a line at a time.

use super::fields::{Fields, quoted};
use super::{ops, version_1};
use crate::infer::require;
use crate::{Array, Error, Graph, Id, Node, Op, Origin, Output, Port};
use std::collections::{HashMap, HashSet};

/// How deeply rules and bodies may nest together, which bounds the recursion.
const NESTING: usize = 64;

/// The valid graph that `text` describes. `constant` gives the value of each constant that is
/// written without one.
pub fn parse(
    text: &str,
    mut constant: impl FnMut(Id) -> Result<Array, String>,
) -> Result<Graph, Error> {
    let mut reader = Reader { lines: text.lines(), number: 0, has_else: false };
    let graph = reader
        .graph(0, &mut constant)
        .map_err(|cause| Error::new(format!("line {}: {cause}", reader.number)))?;
    graph.verify()?;
    Ok(graph)
}

struct Reader<'t> {
    lines: std::str::Lines<'t>,
    number: usize,
    /// Whether the line that closed the last graph opens another.
    has_else: bool,
}

impl Reader<'_> {
    /// The lines up to the end of the text or, inside a rule or a body, up to its closing brace.
    fn graph(
        &mut self,
        depth: usize,
        constant: &mut dyn FnMut(Id) -> Result<Array, String>,
    ) -> Result<Graph, String> {
        require!(depth <= NESTING, "bodies and rules nest more than {NESTING} deep");
        let mut graph = Graph::default();
        let mut labels = HashMap::new();
        let mut ports = HashSet::new();
        while let Some(line) = self.lines.next().map(str::trim) {
            self.number += 1;
            let find = |word: &str| {
                labels.get(&label(word)?).copied().ok_or(format!("{word} is not defined above"))
            };
            let (head, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            match head {
                _ if head.is_empty() || head.starts_with('#') => {}
                "}" if depth > 0 && matches!(rest.trim(), "" | "else {") => {
                    self.has_else = !rest.is_empty();
                    return Ok(graph);
                }
                "output" | "update" => {
                    let (name, rest) = quoted(rest.trim_start())?;
                    let port = if head == "output" {
                        Port::Result(name.into())
                    } else {
                        Port::Update(name.into())
                    };
                    require!(ports.insert(port.clone()), "there is already an {port}");
                    graph.outputs.push(Output { port, value: find(rest.trim())? });
                }
                _ => {
                    let own = label(head)?;
                    let origin = Origin::Label(format!("line {}", self.number).into());
                    let mut fields =
                        Fields::read(rest.trim_start().strip_prefix('=').ok_or("expected `=`")?)?;
                    let args =
                        fields.operands.iter().map(|word| find(word)).collect::<Result<_, _>>()?;
                    let mut has_graph = fields.opens_graph;
                    while has_graph {
                        let inline =
                            &mut |_| Err("a constant in a body or a rule needs its values".into());
                        fields.graphs.push(self.graph(depth + 1, inline)?);
                        has_graph = self.has_else;
                    }
                    version_1::name_format(&mut fields);
                    let result = version_1::take_result(&mut fields);
                    let op = ops::read(&mut fields, || constant(own))?;
                    let ty = fields.ty.clone();
                    let numerics = fields.optional("numerics")?;
                    fields.finish()?;
                    let mut node = Node { op, args, ty, numerics, origin };
                    check(&graph, &node, depth)?;
                    if let Some((index, ty)) = result {
                        let args = [Id::new(graph.nodes.len())][..].into();
                        graph.nodes.push(node.clone());
                        node = Node { op: Op::Result(index, ty.clone()), args, ty, ..node };
                    }
                    graph.check_results(&node)?;
                    require!(
                        labels.insert(own, Id::new(graph.nodes.len())).is_none(),
                        "{head} is defined twice"
                    );
                    graph.nodes.push(node);
                    graph.check_size()?;
                }
            }
        }
        require!(depth == 0, "a body or a rule has no closing brace");
        require!(!graph.outputs.is_empty(), "the text ends before any output or update");
        Ok(graph)
    }
}

fn label(word: &str) -> Result<Id, String> {
    let number = word.strip_prefix('%').and_then(|digits| digits.parse::<u32>().ok());
    number
        .map(|number| Id::new(number as usize))
        .ok_or_else(|| format!("expected a value such as %0, not `{word}`"))
}

fn check(graph: &Graph, node: &Node, depth: usize) -> Result<(), String> {
    let name = node.op.name();
    let operands = graph.operand_types(node);
    require!(
        depth == 0 || !matches!(node.op, Op::Parameter(..)),
        "a body or a rule cannot read a parameter"
    );
    let ty = node
        .op
        .infer(&operands)
        .map_err(|cause| Error::refusal(name, &operands, &cause, Origin::Unknown).message)?;
    require!(ty == node.ty, "{name} gives {ty}, not {}", node.ty);
    Ok(())
}
