//! Planning a graph that has loops and branches.
//!
//! The graph and each body are split at their loops and branches into straight *pieces* (`level`).
//! Each piece is rewritten, cut and fused like any graph, so those passes know nothing of control
//! flow. The pieces are then linked into one graph and one list of regions, with a [`Schedule`].
//!
//! The linked graph numbers the values and has their types. A value that only the schedule
//! defines, such as a slice, is a `result` with no operand there.

mod level;
mod rows;
mod strips;

use super::schedule::{Head, Item, Passes, Schedule};
use super::{Setting, Straight, fused};
use crate::{Error, Numerics, Result};
use gradloom_ir::{Control, Graph, Id, Node, Op, Output, Port, Type};
use gradloom_passes::control::{TakesStrip, idling, streamline};
use gradloom_passes::cut::Pages;
use gradloom_passes::fuse::Fused;
use gradloom_passes::indexing::by_rows;
use gradloom_passes::partition::Region;
use indexmap::IndexMap;
use level::{Export, Level, Piece};
use std::collections::HashMap;

/// A value in the linked graph.
#[derive(Clone, Debug)]
struct Held {
    /// The type that it is stored as. That of a sequence may have padded rows.
    ty: Type,
    pages: Vec<Id>,
}

/// The kernels of a graph or a body, and its outputs.
#[derive(Default)]
struct Linked {
    /// The regions that depend only on what is fixed, and so can run ahead of it.
    prepared: Vec<Region>,
    items: Vec<Item>,
    outputs: Vec<Held>,
}

struct Linker<'s> {
    setting: &'s Setting,
    /// The bytes of the GPU's largest binding, if there is a GPU.
    limit: Option<usize>,
    graph: Graph,
    fired: IndexMap<&'static str, usize>,
}

/// The regions of a graph without effects, those that are prepared last, and the others' schedule.
pub(super) fn link(
    graph: &Graph,
    numerics: Numerics,
    setting: &Setting,
) -> Result<(Fused, Schedule)> {
    let takes_strip = |body: &Graph, numerics| strips::is_one_kernel(body, numerics, setting);
    let gpu = setting.gpu.is_ok().then_some(&takes_strip as TakesStrip<'_>);
    let source = streamline(graph, numerics, gpu).map_err(Error::graph)?;
    let limit = setting.gpu.as_ref().ok().map(|gpu| gpu.binding_bytes);
    let mut linker = Linker { setting, limit, graph: Graph::default(), fired: IndexMap::new() };
    let mut level = Level::new(&source, numerics);
    for (id, node) in source.iter() {
        if let Op::Input(..) | Op::Parameter(..) = node.op {
            level.hold(id, linker.leaf(node));
        }
    }
    let Linked { prepared, items, outputs } = linker.level(level, None)?;
    let Linker { mut graph, fired, .. } = linker;
    for (Output { port, .. }, held) in source.outputs.iter().zip(outputs) {
        graph
            .outputs
            .extend(held.pages.into_iter().map(|value| Output { port: port.clone(), value }));
    }
    let (schedule, mut regions) = Schedule::of(items, source);
    regions.extend(prepared);
    Ok((Fused { graph, regions, fired: fired.into_iter().collect() }, schedule))
}

impl Linker<'_> {
    /// Links a graph or a body. A body's outputs go to `targets`.
    fn level(&mut self, mut level: Level<'_>, targets: Option<&[Held]>) -> Result<Linked> {
        let mut linked = Linked::default();
        let mut outputs = vec![None; level.graph.outputs.len()];
        for segment in 0..level.segments() {
            let control = level.control_after(segment);
            let operands =
                control.map_or(Vec::new(), |(node, op)| self.stored_operands(&mut level, node, op));
            let (positions, mut exports) = level.outputs_in(segment, targets);
            level.add_exports(segment, &operands, &mut exports);
            let made = self.piece(&level, &exports, true, &mut linked)?;
            positions
                .into_iter()
                .zip(&made)
                .for_each(|(at, held)| outputs[at] = Some(held.clone()));
            level.note(&exports, &made);

            let Some((node, op)) = control else { continue };
            let stored = operands.iter().map(|operand| level.stored(operand, &exports, &made));
            let (items, results) = self.control(&level, (node, op), &Vec::from_iter(stored))?;
            match targets {
                Some(_) => linked.items.extend(items),
                None => linked.items.push(Item::Nest(items, pages_of(&results))),
            }
            level.hold_results(segment, &results);
        }
        linked.outputs = outputs.into_iter().flatten().collect();
        Ok(linked)
    }

    /// How the sequences and the shared operands of a loop or a branch must be stored.
    fn stored_operands(
        &mut self,
        level: &mut Level<'_>,
        node: &Node,
        op: &Control,
    ) -> Vec<(Id, Type)> {
        let graph = level.graph;
        let layout = rows::Layout::of(op, self.limit);
        let [_, sequences, shared] = op.split(&node.args);
        let sequences = sequences.iter().map(|&id| {
            let stored = layout.padded(&graph[id].ty);
            // A loop reads only its own rows, so those of a longer stack need no copy.
            let longer = level.held_with_more_rows(id).map(|base| (base, graph[base].ty.clone()));
            let serves = |(_, ty): &(Id, Type)| stored == graph[id].ty && !self.is_paged(ty);
            longer.filter(serves).unwrap_or((id, stored))
        });
        let wanted =
            Vec::from_iter(sequences.chain(shared.iter().map(|&id| (id, graph[id].ty.clone()))));
        let stored = |(mut id, mut ty): (Id, Type)| {
            // A reshape has its operand's bytes, so it needs no copy unless pages divide them.
            while matches!(graph[id].op, Op::Reshape(_)) && ty == graph[id].ty && !level.holds(id) {
                let base = graph[id].args[0];
                if self.is_paged(&ty) {
                    break;
                }
                (id, ty) = (base, graph[base].ty.clone());
            }
            if matches!(graph[id].op, Op::Constant(_)) && !level.holds(id) {
                level.hold(id, self.leaf(&graph[id]));
            }
            (id, ty)
        };
        wanted.into_iter().map(stored).collect()
    }

    /// The kernels of a loop or a branch, and its results. `stored` are its operands but the state.
    fn control(
        &mut self,
        level: &Level<'_>,
        (node, op): (&Node, &Control),
        stored: &[Vec<Id>],
    ) -> Result<(Vec<Item>, Vec<Held>)> {
        let [_, sequences, shared] = op.split(&node.args);
        let (of_sequences, of_shared) = stored.split_at(sequences.len());
        let held = |(&id, pages): (&Id, &Vec<Id>)| Held {
            ty: level.graph[id].ty.clone(),
            pages: pages.clone(),
        };
        let shared = Vec::from_iter(shared.iter().zip(of_shared).map(held));
        match op {
            Control::Cond(_) => self.link_branches(level, (node, op), &shared),
            _ => self.link_loop(level, (node, op), of_sequences, &shared),
        }
    }

    /// Both branches write the same results. The first of `shared` is the condition.
    fn link_branches(
        &mut self,
        level: &Level<'_>,
        (node, op): (&Node, &Control),
        shared: &[Held],
    ) -> Result<(Vec<Item>, Vec<Held>)> {
        let numerics = node.numerics.unwrap_or(level.numerics);
        let results = self.values(&op.results(), node);
        let mut items = Vec::new();
        let sides = [Passes::Then { condition: shared[0].pages[0] }, Passes::Else];
        for (body, side) in op.bodies().iter().zip(sides) {
            let branch = self.body(body, numerics, [shared, &[]], &results)?;
            items.push(Item::Block(Head::new(side, node), branch.items));
        }
        Ok((items, results))
    }

    /// `of_sequences` has the pages of each sequence.
    fn link_loop(
        &mut self,
        level: &Level<'_>,
        (node, op): (&Node, &Control),
        of_sequences: &[Vec<Id>],
        shared: &[Held],
    ) -> Result<(Vec<Item>, Vec<Held>)> {
        let numerics = node.numerics.unwrap_or(level.numerics);
        let [start, sequences, _] = op.split(&node.args);
        let ty = |id: &Id| &level.graph[*id].ty;

        // The loop swaps the state's buffers, so it starts from copies that nothing else reads.
        let state = self.values(start.iter().map(ty), node);
        let copies = start.iter().zip(&state).map(|(&id, own)| Export::to(id, own.clone()));
        let mut entry = Linked::default();
        self.piece(level, &Vec::from_iter(copies), false, &mut entry)?;

        let layout = rows::Layout::of(op, self.limit);
        let stacks = &op.results()[start.len()..];
        let slices = self.values(&Vec::from_iter(sequences.iter().map(|id| ty(id).row())), node);
        let next = self.values(start.iter().map(ty), node);
        let rows = self.values(&Vec::from_iter(stacks.iter().map(Type::row)), node);
        let stacks = Vec::from_iter(stacks.iter().map(|ty| layout.padded(ty)));
        let stacks = self.values(&stacks, node);

        let mut body = Graph::clone(&op.bodies()[0]);
        let mut head = Head::new(self.passes(op, &state, numerics), node);
        if let Passes::While { idles: true, .. } = head.passes {
            body = idling(&body).map_err(Error::graph)?;
        }
        head.carries = pages_of(&state).into_iter().zip(pages_of(&next)).map(Into::into).collect();
        for ((id, pages), slice) in sequences.iter().zip(of_sequences).zip(&slices) {
            let sequence = Held { ty: layout.padded(ty(id)), pages: pages.clone() };
            head.slices.extend(rows::windows(&self.graph, &sequence, slice));
        }
        for (stack, row) in stacks.iter().zip(&rows) {
            head.rows.extend(rows::windows(&self.graph, stack, row));
        }

        let varying = [&state[..], &slices].concat();
        let steps = self.body(&body, numerics, [&varying, shared], &[next, rows].concat())?;
        // What a body could prepare runs once in each run of the loop, before its first step.
        let hoisted =
            steps.prepared.into_iter().map(|region| Region { is_prepared: false, ..region });
        entry.items.extend(hoisted.map(|region| Item::Kernel(region.into())));
        entry.items.push(Item::Block(head, steps.items));
        Ok((entry.items, [state, stacks].concat()))
    }

    /// How often the body of a loop with this `state` runs.
    fn passes(&self, op: &Control, state: &[Held], numerics: Numerics) -> Passes {
        let body = &op.bodies()[0];
        if let Control::Scan(scan, _) = op {
            let is_one_kernel = strips::is_one_kernel(body, numerics, self.setting);
            let strip = body.as_strip().filter(|_| is_one_kernel).map(|(own, _)| own.length);
            return Passes::Counted { length: scan.length, is_reversed: scan.is_reversed, strip };
        }
        // An inner while loop might not end on the state of a step too many.
        let is_while = |node: &Node| matches!(node.op, Op::Control(Control::While(..)));
        let idles = self.limit.is_some() && !body.nested_nodes().into_iter().any(is_while);
        Passes::While { condition: state[0].pages[0], idles }
    }

    /// Links a body whose inputs are `varying` and then `fixed`.
    fn body(
        &mut self,
        body: &Graph,
        numerics: Numerics,
        [varying, fixed]: [&[Held]; 2],
        targets: &[Held],
    ) -> Result<Linked> {
        if strips::is_one_kernel(body, numerics, self.setting) {
            let region = Region {
                graph: body.clone(),
                inputs: [pages_of(varying), pages_of(fixed)].concat(),
                outputs: pages_of(targets),
                members: Vec::new(),
                numerics,
                has_outliers: false,
                is_prepared: false,
                verdicts: Vec::new(),
            };
            return Ok(Linked { items: vec![Item::Kernel(region.into())], ..Linked::default() });
        }
        let body = by_rows(body.clone()).map_err(Error::graph)?;
        let mut level = Level::new(&body, numerics);
        // A branch that is not taken must cost nothing, so it has nothing fixed and prepares
        // nothing.
        level.may_prepare = !fixed.is_empty();
        let inputs = Vec::from_iter(body.inputs().map(|(id, ..)| id));
        for (&id, held) in inputs.iter().zip(varying.iter().chain(fixed)) {
            level.hold(id, held.clone());
        }
        level.fixed.extend(&inputs[varying.len()..]);
        self.level(level, Some(targets))
    }

    /// Plans the piece that computes `exports`, adds its regions to `linked`, and gives its values.
    fn piece(
        &mut self,
        level: &Level<'_>,
        exports: &[Export],
        may_prepare: bool,
        linked: &mut Linked,
    ) -> Result<Vec<Held>> {
        if exports.is_empty() {
            return Ok(Vec::new());
        }
        let Piece { graph, imports } = level.piece(exports).map_err(Error::graph)?;
        let straight = Straight::Piece { may_prepare: may_prepare && level.may_prepare };
        let Fused { graph, regions, fired } =
            fused(&graph, level.numerics, self.setting, straight)?;
        fired.into_iter().for_each(|(rule, count)| *self.fired.entry(rule).or_default() += count);

        let mut ports: IndexMap<&Port, Vec<Id>> = IndexMap::new();
        graph
            .outputs
            .iter()
            .for_each(|output| ports.entry(&output.port).or_default().push(output.value));
        let mut targets: HashMap<Id, Id> = HashMap::new();
        for (pages, export) in ports.values().zip(exports) {
            let target = export.target.iter().flat_map(|target| &target.pages);
            targets.extend(pages.iter().copied().zip(target.copied()));
        }
        let renamed = self.append(&graph, &imports, &targets)?;
        let rename = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| renamed[id.index()]));
        for mut region in regions {
            for ids in [&mut region.inputs, &mut region.outputs, &mut region.members] {
                *ids = rename(ids);
            }
            match region.is_prepared {
                true => linked.prepared.push(region),
                false => linked.items.push(Item::Kernel(region.into())),
            }
        }
        let held = |(pages, export): (&Vec<Id>, &Export)| Held {
            ty: export.ty.clone(),
            pages: rename(pages),
        };
        Ok(ports.values().zip(exports).map(held).collect())
    }

    /// Copies the nodes of a piece that are not here yet, and gives the id that each has here.
    fn append(
        &mut self,
        piece: &Graph,
        imports: &HashMap<Op, Held>,
        targets: &HashMap<Id, Id>,
    ) -> Result<Vec<Id>> {
        let mut renamed: Vec<Id> = Vec::with_capacity(piece.nodes.len());
        for (id, node) in piece.iter() {
            let imported = match node.op {
                Op::Input(..) | Op::Parameter(..) => {
                    imports.get(&node.op).map(|held| held.pages[0])
                }
                Op::Page { start, .. } => imports.get(&piece[node.args[0]].op).map(|held| {
                    held.pages[self.ranges(&held.ty).partition_point(|page| page.start < start)]
                }),
                _ => targets.get(&id).copied(),
            };
            let args = node.args.iter().map(|arg| renamed[arg.index()]).collect();
            renamed.push(imported.unwrap_or_else(|| self.push(Node { args, ..node.clone() })));
        }
        self.graph.check_size().map_err(|cause| Error::graph(gradloom_ir::Error::new(cause)))?;
        Ok(renamed)
    }

    /// An input, a parameter or a constant.
    fn leaf(&mut self, node: &Node) -> Held {
        let leaf = self.push(node.clone());
        let mut pages = vec![leaf];
        if self.is_paged(&node.ty) {
            let page = |range: std::ops::Range<usize>| Node {
                op: Op::Page { start: range.start, length: range.len() },
                args: [leaf][..].into(),
                ty: Type::new(node.ty.dtype, &[range.len()]),
                ..node.clone()
            };
            pages = self.ranges(&node.ty).into_iter().map(|range| self.push(page(range))).collect();
        }
        Held { ty: node.ty.clone(), pages }
    }

    /// New values of `types`, which the schedule of `control` defines.
    fn values<'t>(
        &mut self,
        types: impl IntoIterator<Item = &'t Type>,
        control: &Node,
    ) -> Vec<Held> {
        let value = |whole: &Type| {
            let is_paged = self.is_paged(whole);
            let pages = self.ranges(whole).into_iter().map(|range| {
                let ty =
                    if is_paged { Type::new(whole.dtype, &[range.len()]) } else { whole.clone() };
                let (op, args) = (Op::Result(0, ty.clone()), Default::default());
                self.push(Node { op, args, ty, numerics: None, origin: control.origin.clone() })
            });
            Held { ty: whole.clone(), pages: pages.collect() }
        };
        types.into_iter().map(value).collect()
    }

    fn push(&mut self, node: Node) -> Id {
        self.graph.nodes.push(node);
        Id::new(self.graph.nodes.len() - 1)
    }

    /// The elements in each page of a tensor.
    fn ranges(&self, ty: &Type) -> Vec<std::ops::Range<usize>> {
        Pages::ranges(ty, self.limit.unwrap_or(usize::MAX))
    }

    fn is_paged(&self, ty: &Type) -> bool {
        self.limit.is_some_and(|limit| Pages::of(ty, limit).is_some())
    }
}

fn pages_of(values: &[Held]) -> Vec<Id> {
    values.iter().flat_map(|held| held.pages.iter().copied()).collect()
}
