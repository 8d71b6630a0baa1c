//! Sequences and optionals. They exist only while a model is traced, so their lengths are known then,
//! and a loop that uses one is unrolled.

use super::control::check_body;
use super::need::Stop;
use super::node::{Node, Outcome, count, counts};
use super::ops;
use super::scope::Scope;
use super::steps::Step;
use crate::DType::{Bool, I64};
use crate::Value;
use crate::trace::{position, require};

/// The most tensors in a sequence. Each insertion copies the list.
const LONGEST: usize = 1 << 14;
/// The most nodes that one trace unrolls, which keeps it to seconds.
const MOST_UNROLLED: usize = 1 << 18;

/// Anything that a name can stand for. An optional that is present is its element.
#[derive(Clone)]
pub enum Item<'t> {
    Tensor(Value<'t>),
    Sequence(Vec<Value<'t>>),
    /// An empty optional.
    Nothing,
}

impl<'t> Item<'t> {
    fn tensor(self) -> Outcome<Value<'t>> {
        match self {
            Item::Tensor(value) => Ok(value),
            _ => Err("a sequence or an empty optional stands where a tensor must".into()),
        }
    }

    fn sequence(self) -> Outcome<Vec<Value<'t>>> {
        match self {
            Item::Sequence(tensors) => Ok(tensors),
            _ => Err("its first input is not a sequence".into()),
        }
    }
}

impl<'a, 't> Scope<'a, 't> {
    /// Whether the step at `position` takes or gives more than tensors.
    pub fn involves_sequences(&self, position: usize) -> bool {
        let steps = &self.network.steps;
        let step = &steps[position];
        let reads_one =
            |step: &Step| step.node.input.iter().any(|name| self.collections.contains_key(&**name));
        match &*step.node.op_type {
            "Identity" => reads_one(step),
            "Loop" => steps[position..step.next].iter().any(reads_one),
            "ConcatFromSequence" | "SplitToSequence" => true,
            op => op.starts_with("Sequence") || op.starts_with("Optional"),
        }
    }

    /// [`Scope::import`] for such a step.
    pub fn import_with_sequences(&mut self, position: usize) -> Result<usize, Stop> {
        let step = &self.network.steps[position];
        let inputs = Vec::from_iter(step.node.input.iter().map(|name| self.item(name)));
        let results = match &*step.node.op_type {
            "Loop" => self.unroll(position, inputs)?,
            "SequenceMap" => self.map_sequence(position, inputs)?,
            _ => self.with_node(position, |node| {
                ops::check_signature(node.proto)?;
                require!(node.proto.output.len() == 1, "it has one output");
                Ok(vec![apply(node, inputs.into_iter().next().unwrap_or(Item::Nothing))?])
            })?,
        };
        let Some(results) = results else { return Ok(self.network.steps.len()) };
        self.bind(&step.node.output, results);
        Ok(step.next)
    }

    fn item(&self, name: &str) -> Item<'t> {
        let tensor = || self.values.get(name).map_or(Item::Nothing, |&value| Item::Tensor(value));
        self.collections.get(name).cloned().unwrap_or_else(tensor)
    }

    fn bind(&mut self, names: &'a [String], items: Vec<Item<'t>>) {
        for (name, item) in names.iter().zip(items).filter(|(name, _)| !name.is_empty()) {
            // An optional may be empty in one step of a loop, and a tensor in the next.
            self.collections.remove(&**name);
            self.values.remove(&**name);
            match item {
                Item::Tensor(value) => drop(self.values.insert(name, value)),
                other => drop(self.collections.insert(name, other)),
            }
        }
    }

    /// Traces the body of the step at `position` once more. After a mistake, that gives `None`.
    fn call_body(&mut self, position: usize, arguments: Vec<Item<'t>>) -> Option<Vec<Item<'t>>> {
        let step = &self.network.steps[position];
        self.unrolled += step.next - position;
        if self.unrolled > MOST_UNROLLED {
            let cause = format!("it unrolls to more than the limit of {MOST_UNROLLED} nodes");
            self.refuse(position, cause);
            return None;
        }
        self.bind(&step.arguments, arguments);
        let was_in_body = std::mem::replace(&mut self.is_in_body, true);
        self.trace_all(position + 1..step.next, &[]);
        self.is_in_body = was_in_body;
        (!self.t.has_failed()).then(|| step.results.iter().map(|name| self.item(name)).collect())
    }

    fn unroll(
        &mut self,
        position: usize,
        inputs: Vec<Item<'t>>,
    ) -> Result<Option<Vec<Item<'t>>>, Stop> {
        let (t, step) = (self.t, &self.network.steps[position]);
        let mut state = Vec::from_iter(inputs.into_iter().skip(2));
        let carried = state.len();
        let checked = self.with_node(position, |node| {
            ops::check_signature(node.proto)?;
            let stacks = check_body(node, step, [2 + carried, 1 + carried], carried)?;
            require!(node.optional(0).is_some(), "a Loop that uses a sequence needs a trip count");
            let has_condition = node.optional(1).is_some();
            let starts = !has_condition || node.scalar(1)?.to_i64() != 0;
            Ok((if starts { node.scalar(0)?.to_i64() } else { 0 }, has_condition, stacks))
        });
        let Some((count, has_condition, stacks)) = checked? else { return Ok(None) };

        let mut rows = vec![Vec::new(); stacks];
        for number in 0..count {
            let head = [t.full(I64, [], number), t.full(Bool, [], true)].map(Item::Tensor);
            let arguments = head.into_iter().chain(state).collect();
            let Some(mut results) = self.call_body(position, arguments) else { return Ok(None) };
            let condition = results.remove(0);
            rows.iter_mut().zip(results.split_off(carried)).for_each(|(all, row)| all.push(row));
            state = results;
            if has_condition && number + 1 < count {
                match self.with_node(position, |node| goes_on(node, condition.tensor()?))? {
                    Some(true) => {}
                    Some(false) => break,
                    None => return Ok(None),
                }
            }
        }
        self.with_node(position, |_| {
            for all in rows {
                state.push(Item::Tensor(t.stack(&tensors(all)?, 0)));
            }
            Ok(state)
        })
    }

    fn map_sequence(
        &mut self,
        position: usize,
        inputs: Vec<Item<'t>>,
    ) -> Result<Option<Vec<Item<'t>>>, Stop> {
        let step = &self.network.steps[position];
        let checked = self.with_node(position, |node| {
            ops::check_signature(node.proto)?;
            check_body(node, step, [inputs.len(), 1], step.results.len().min(1))?;
            let length = inputs.first().cloned().unwrap_or(Item::Nothing).sequence()?.len();
            let fits =
                |item: &Item<'t>| !matches!(item, Item::Sequence(own) if own.len() != length);
            require!(inputs.iter().all(fits), "its sequences differ in length");
            Ok(length)
        });
        let Some(length) = checked? else { return Ok(None) };
        let mut mapped = vec![Vec::new(); step.results.len()];
        for at in 0..length {
            let element = |item: &Item<'t>| match item {
                Item::Sequence(tensors) => Item::Tensor(tensors[at]),
                whole => whole.clone(),
            };
            let arguments = inputs.iter().map(element).collect();
            let Some(results) = self.call_body(position, arguments) else { return Ok(None) };
            mapped.iter_mut().zip(results).for_each(|(all, result)| all.push(result));
        }
        let sequence = |all| tensors(all).map(Item::Sequence);
        self.with_node(position, |_| mapped.into_iter().map(sequence).collect())
    }
}

fn tensors(items: Vec<Item<'_>>) -> Outcome<Vec<Value<'_>>> {
    items.into_iter().map(Item::tensor).collect()
}

/// Whether an unrolled loop takes another step. If only a run can tell, it must.
fn goes_on<'t>(n: &Node<'_, 't>, condition: Value<'t>) -> Outcome<bool> {
    let condition = condition.reshape([]);
    let known = n.folded(condition).map(|known| known.get(0).to_i64() != 0);
    if known.is_none() {
        let message =
            "a Loop that uses a sequence ends before its trip count, which is not supported";
        n.t.assert(condition, condition, message);
    }
    Ok(known.unwrap_or(true))
}

/// An operator without a body, whose `first` input may be more than a tensor.
fn apply<'t>(n: &Node<'_, 't>, first: Item<'t>) -> Outcome<Item<'t>> {
    let is_present = !matches!(first, Item::Nothing);
    Ok(match &*n.proto.op_type {
        "Identity" | "Optional" => first,
        "OptionalHasElement" => Item::Tensor(n.t.full(Bool, [], is_present)),
        "OptionalGetElement" if is_present => first,
        "OptionalGetElement" => return Err("the optional is empty".into()),
        "SequenceEmpty" => Item::Sequence(Vec::new()),
        "SequenceConstruct" => Item::Sequence(n.all()?),
        "SplitToSequence" => Item::Sequence(split(n, first.tensor()?)?),
        "SequenceLength" => Item::Tensor(n.t.full(I64, [], first.sequence()?.len() as i64)),
        "ConcatFromSequence" => {
            let (tensors, axis) = (first.sequence()?, n.required("axis")?);
            let stacks = n.or("new_axis", false)?;
            Item::Tensor(if stacks {
                n.t.stack(&tensors, axis)
            } else {
                n.t.concat(&tensors, axis)
            })
        }
        "SequenceAt" => {
            let tensors = first.sequence()?;
            Item::Tensor(tensors[place(n.scalar(1)?.to_i64(), tensors.len())?])
        }
        "SequenceErase" => {
            let mut tensors = first.sequence()?;
            let number = if n.optional(1).is_some() { n.scalar(1)?.to_i64() } else { -1 };
            let _ = tensors.remove(place(number, tensors.len())?);
            Item::Sequence(tensors)
        }
        "SequenceInsert" => {
            let mut tensors = first.sequence()?;
            let length = tensors.len();
            require!(length < LONGEST, "a sequence holds {LONGEST} tensors at most");
            let number =
                if n.optional(2).is_some() { n.scalar(2)?.to_i64() } else { length as i64 };
            let at = if number == length as i64 { length } else { place(number, length)? };
            tensors.insert(at, n.input(1)?);
            Item::Sequence(tensors)
        }
        _ => return Err("it is not supported".into()),
    })
}

/// The place in a sequence of a `number` that may count from its end.
fn place(number: i64, length: usize) -> Outcome<usize> {
    let place = number.try_into().ok().and_then(|number| position(number, length));
    place.ok_or_else(|| format!("a sequence of {length} has no position {number}"))
}

fn split<'t>(n: &Node<'_, 't>, x: Value<'t>) -> Outcome<Vec<Value<'t>>> {
    let axis = n.axis(x, 0)?;
    let total = x.dim(axis);
    let lengths = match n.optional(1) {
        Some(given) if given.rank() > 0 => counts(&n.required_list(1, "split")?)?,
        given => {
            let most = if given.is_some() { count(n.scalar(1)?.to_i64())? } else { 1 };
            require!(most > 0, "the parts have a length of zero");
            let starts = (0..total).step_by(most).take(LONGEST + 1);
            starts.map(|start| most.min(total - start)).collect()
        }
    };
    require!(lengths.len() <= LONGEST, "a sequence holds {LONGEST} tensors at most");
    let parts = ops::parts(x, axis, lengths)?;
    let keeps_axis = n.optional(1).is_some() || n.or("keepdims", true)?;
    Ok(parts.into_iter().map(|part| if keeps_axis { part } else { part.squeeze(axis) }).collect())
}
