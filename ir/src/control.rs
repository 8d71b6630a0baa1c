//! Loops and branches.
//!
//! A body is closed. It takes one input for each operand of its node, by position, and reads
//! nothing else. The operands come in three groups:
//!
//! | Group | The body gets | JAX's word |
//! |---|---|---|
//! | state | what the step before gave, or in the first step the operand | carry |
//! | sequences | one slice along the first axis | xs |
//! | shared | the operand | consts |
//!
//! A body gives the next state, and then any other results.

use crate::infer::require;
use crate::{Body, Builder, DType, Expr, Graph, Op, Type};

/// The most steps of a scan, and the largest bound of a while loop. Steps are counted in i32.
pub const MAX_STEPS: usize = i32::MAX as usize;

/// A loop or a branch. [`Op::Result`] gives each of its results.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Control {
    /// `(state.., sequence.., shared..)`: the last state, and then each of the body's other
    /// results, stacked. Row `i` of a stack comes from the step that read slice `i`.
    Scan(Scan, Body),
    /// `(goes_on, state.., shared..)`: the last state, of which the single bool `goes_on` is part.
    /// It takes steps while that holds, but no more than the bound, if there is one.
    While(Option<usize>, Body),
    /// `(predicate, shared..)`: the results of the first body if the single bool `predicate` holds,
    /// and otherwise those of the second. The other body does not run.
    Cond([Body; 2]),
}

/// The attributes of [`Control::Scan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scan {
    /// How many steps it takes.
    pub length: usize,
    /// Whether it takes the last slices first.
    pub is_reversed: bool,
    /// How many operands are state.
    pub carried: usize,
    /// How many are sequences.
    pub scanned: usize,
}

impl Control {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Control::Scan(..) => "scan",
            Control::While(..) => "while",
            Control::Cond(_) => "cond",
        }
    }

    /// A loop's one body, or a cond's two.
    pub fn bodies(&self) -> &[Body] {
        match self {
            Control::Scan(_, body) | Control::While(_, body) => std::slice::from_ref(body),
            Control::Cond(branches) => branches,
        }
    }

    /// The same op with what `change` makes of each body.
    pub fn map_bodies<E>(
        &self,
        mut change: impl FnMut(&Body) -> Result<Body, E>,
    ) -> Result<Control, E> {
        Ok(match self {
            Control::Scan(scan, body) => Control::Scan(*scan, change(body)?),
            Control::While(bound, body) => Control::While(*bound, change(body)?),
            Control::Cond([first, second]) => Control::Cond([change(first)?, change(second)?]),
        })
    }

    /// How many of its operands, and of its results, are state.
    pub fn carried(&self) -> usize {
        match self {
            Control::Scan(scan, _) => scan.carried,
            Control::While(_, body) => body.outputs.len(),
            Control::Cond(_) => 0,
        }
    }

    /// Something for each operand, as the parts for the state, the sequences and the shared ones.
    pub fn split<'a, T>(&self, operands: &'a [T]) -> [&'a [T]; 3] {
        let scanned = if let Control::Scan(scan, _) = self { scan.scanned } else { 0 };
        let (state, rest) = operands.split_at(self.carried());
        [state, &rest[..scanned], &rest[scanned..]]
    }

    /// The type of each result.
    pub fn results(&self) -> Vec<Type> {
        (0..).map_while(|index| self.result(index)).collect()
    }

    pub(crate) fn result(&self, index: usize) -> Option<Type> {
        let body = &self.bodies()[0];
        let ty = &body[body.outputs.get(index)?.value].ty;
        Some(match self {
            Control::Scan(scan, _) if index >= scan.carried => ty.stacked(scan.length),
            _ => ty.clone(),
        })
    }

    /// Whether a body holds an assertion.
    pub fn has_effect(&self) -> bool {
        self.bodies().iter().any(Body::has_effect)
    }

    /// The same op with no assertions in its bodies.
    pub fn without_assertions(&self) -> Control {
        let quiet = |body: &Body| match body.has_effect() {
            true => Body::new(body.without_assertions()),
            false => Ok(body.clone()),
        };
        self.map_bodies(quiet).expect("a body stays one when it loses nodes")
    }

    /// Those of every step of a scan, of one step of a while loop, or of the costlier branch.
    pub(crate) fn flops(&self) -> f64 {
        let once = self.bodies().iter().map(|body| body.total_flops()).fold(0.0, f64::max);
        if let Control::Scan(scan, _) = self { once * scan.length as f64 } else { once }
    }

    /// Checks the bodies' signatures against the operands.
    pub(crate) fn check(&self, operands: &[&Type]) -> Result<(), String> {
        let carried = self.carried();
        require!(carried <= operands.len(), "it needs {carried} operands for its state");
        let mut inputs = Vec::from_iter(operands.iter().copied().cloned());
        match self {
            &Control::Scan(Scan { length, scanned, .. }, _) => {
                check_steps(length)?;
                require!(scanned <= operands.len() - carried, "it needs {scanned} sequences");
                for ty in &mut inputs[carried..carried + scanned] {
                    require!(ty.shape.first() == Some(&length), "{ty} has no {length} slices");
                    *ty = ty.row();
                }
            }
            Control::While(bound, _) => {
                check_steps(bound.unwrap_or(0))?;
                check_condition(operands[..carried].first().copied())?;
            }
            Control::Cond([first, second]) => {
                check_condition(operands.first().copied())?;
                require!(
                    first.output_types().eq(second.output_types()),
                    "one branch gives ({}) and the other ({})",
                    list(first.output_types()),
                    list(second.output_types())
                );
            }
        }
        for body in self.bodies() {
            require!(
                !body.nodes.iter().any(|node| matches!(node.op, Op::Watch(_))),
                "a body holds a watch; make it a result"
            );
            let taken = || body.inputs().map(|(.., ty)| ty);
            require!(
                taken().eq(&inputs),
                "a body takes ({}), not ({})",
                list(taken()),
                list(&inputs)
            );
            let next = || body.output_types().take(carried);
            require!(
                next().eq(&inputs[..carried]),
                "the state changes from ({}) to ({})",
                list(&inputs[..carried]),
                list(next())
            );
        }
        self.results().iter().try_for_each(Type::check)
    }
}

fn check_steps(count: usize) -> Result<(), String> {
    require!(count <= MAX_STEPS, "{count} steps are more than the limit of {MAX_STEPS}");
    Ok(())
}

fn check_condition(ty: Option<&Type>) -> Result<(), String> {
    require!(ty == Some(&Type::new(DType::Bool, &[])), "the condition must be bool[]");
    Ok(())
}

pub(crate) fn list<'t>(types: impl IntoIterator<Item = &'t Type>) -> String {
    Vec::from_iter(types.into_iter().map(Type::to_string)).join(", ")
}

impl Builder {
    /// Appends a loop or a branch, and gives its results.
    pub fn control<'b>(&'b self, control: Control, operands: &[Expr<'b>]) -> Vec<Expr<'b>> {
        let types = control.results();
        let node = self.add(Op::Control(control), operands);
        types.into_iter().enumerate().map(|(index, ty)| node.apply(Op::Result(index, ty))).collect()
    }
}

impl Graph {
    /// Whether it holds a loop or a branch.
    pub fn has_control(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Control(_)))
    }

    /// Its nodes, and those of the bodies within it at any depth.
    pub fn nested_nodes(&self) -> Vec<&crate::Node> {
        let mut nodes = Vec::from_iter(&self.nodes);
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            if let Op::Control(control) = &node.op {
                nodes.extend(control.bodies().iter().flat_map(|body| &body.nodes));
            }
            next += 1;
        }
        nodes
    }

    /// The graph with no assertions, in its bodies neither. Inputs and parameters stay.
    pub fn without_assertions(&self) -> Graph {
        let builder = Builder::default();
        let values = builder.replay(self, |node, args| match &node.op {
            Op::Assert(_) => args[0],
            Op::Control(control) => builder.add(Op::Control(control.without_assertions()), args),
            op => builder.add(op.clone(), args),
        });
        for output in &self.outputs {
            builder.output(output.port.clone(), values[output.value.index()]);
        }
        let whole = builder.finish().expect("it is a copy of a valid graph");
        whole.prune(|id| matches!(whole[id].op, Op::Input(..) | Op::Parameter(..)))
    }
}
