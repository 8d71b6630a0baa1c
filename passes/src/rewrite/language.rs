//! The e-graph: its nodes, what it knows about each class, and where each node came from.
//!
//! egg gives every e-node an id of its own, which also names its class. A *form* is an e-node under
//! that id. The input's forms come first, so a class's lowest id is its form in the input.

use egg::{Analysis, DidMerge, EGraph, Id, Language};
use gradloom_ir::{self as ir, Array, Context, Graph, Numerics, Op, Scalar, Type, interpreter};
use smallvec::SmallVec;
use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};

/// The longest chain of ops on constants that rules may evaluate.
const KNOWN_DEPTH: usize = 12;
/// The most elements that such a chain may expand to.
const KNOWN_ELEMENTS: usize = 1 << 22;

/// A posture as part of a node's identity: the bits of its tolerance, or none for Exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Posture(Option<u64>);

impl From<Numerics> for Posture {
    fn from(numerics: Numerics) -> Posture {
        Posture(if let Numerics::Envelope(tolerance) = numerics {
            Some(tolerance.to_bits())
        } else {
            None
        })
    }
}

impl Posture {
    pub fn numerics(self) -> Numerics {
        self.0.map_or(Numerics::Exact, |bits| Numerics::Envelope(f64::from_bits(bits)))
    }
}

/// An e-node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term {
    pub op: Op,
    pub posture: Posture,
    /// Sets each barrier apart from every other.
    serial: Option<usize>,
    pub args: SmallVec<[Id; 3]>,
}

impl Language for Term {
    type Discriminant = Discriminant<Op>;

    fn discriminant(&self) -> Discriminant<Op> {
        discriminant(&self.op)
    }

    fn matches(&self, other: &Term) -> bool {
        (&self.op, self.posture, self.serial, self.len())
            == (&other.op, other.posture, other.serial, other.len())
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

/// What holds for every form in a class.
#[derive(Debug)]
pub(super) struct Facts {
    pub ty: Type,
    /// The value everywhere, if the class is a fill.
    pub uniform: Option<Scalar>,
    /// The class's forms, in ascending order.
    pub forms: SmallVec<[Id; 2]>,
    /// How many cheap ops lie between constants and the first form, if nothing else does.
    known_depth: Option<usize>,
}

#[derive(Default)]
pub(super) struct Shapes;

impl Analysis<Term> for Shapes {
    type Data = Facts;

    fn make(egraph: &mut EGraph<Term, Shapes>, term: &Term, id: Id) -> Facts {
        let operands = || term.args.iter().map(|&arg| &egraph[arg].data);
        let types: SmallVec<[&Type; 4]> = operands().map(|facts| &facts.ty).collect();
        let ty = term.op.infer(&types).expect("forms come from valid graphs");
        let is_modest =
            types.iter().map(|ty| ty.elements()).fold(KNOWN_ELEMENTS, usize::max) >= ty.elements();
        let known_depth = match &term.op {
            Op::Constant(_) => Some(0),
            op if is_modest
                && (op.is_view() || matches!(op, Op::Fill(..) | Op::Iota(_) | Op::Map(_))) =>
            {
                operands()
                    .try_fold(0, |depth, facts| Some(depth.max(facts.known_depth? + 1)))
                    .filter(|&depth| depth <= KNOWN_DEPTH)
            }
            _ => None,
        };
        let uniform = if let Op::Fill(value, _) = term.op { Some(value) } else { None };
        Facts { ty, uniform, forms: [id][..].into(), known_depth }
    }

    fn merge(&mut self, kept: &mut Facts, mut other: Facts) -> DidMerge {
        debug_assert_eq!(kept.ty, other.ty, "a rule changed a type");
        if other.forms[0] < kept.forms[0] {
            std::mem::swap(kept, &mut other);
        }
        kept.forms.extend(other.forms);
        kept.forms.sort_unstable();
        // The types agree, so nothing that a parent knows has changed.
        DidMerge(false, false)
    }
}

/// Where a form came from.
#[derive(Clone)]
pub(super) struct History {
    pub context: Context,
    /// A bit for each rule that led to it, by position in the table.
    pub rules: u64,
}

/// Every form that is known of each value in a graph.
pub(super) struct Forms {
    pub egraph: EGraph<Term, Shapes>,
    /// The form of each node of the input.
    pub input: Vec<Id>,
    numerics: Numerics,
    histories: Vec<History>,
    evaluated: RefCell<HashMap<Id, Array>>,
}

impl Forms {
    pub fn new(graph: &Graph, numerics: Numerics) -> Forms {
        let (egraph, evaluated) = Default::default();
        let mut forms =
            Forms { egraph, input: Vec::new(), numerics, histories: Vec::new(), evaluated };
        for node in &graph.nodes {
            let form = forms.add(
                node,
                |forms, arg| forms.input[arg.index()],
                History { context: node.context(), rules: 0 },
            );
            forms.input.push(form);
        }
        forms
    }

    /// Adds `node`, with `class_of` each operand, unless it is there already.
    pub fn add(
        &mut self,
        node: &ir::Node,
        class_of: impl Fn(&Forms, ir::Id) -> Id,
        history: History,
    ) -> Id {
        let id = self.egraph.add(Term {
            op: node.op.clone(),
            posture: history.context.numerics.unwrap_or(self.numerics).into(),
            serial: (node.op == Op::Barrier).then_some(self.count()),
            args: node.args.iter().map(|&arg| class_of(self, arg)).collect(),
        });
        self.histories.resize(self.count(), history);
        id
    }

    /// How many forms there are.
    pub fn count(&self) -> usize {
        self.egraph.nodes().len()
    }

    pub fn term(&self, form: Id) -> &Term {
        self.egraph.id_to_node(form)
    }

    pub fn history(&self, form: Id) -> &History {
        &self.histories[usize::from(form)]
    }

    pub fn facts(&self, class: Id) -> &Facts {
        &self.egraph[class].data
    }

    /// The earliest form of a class, which names it however egg merges classes.
    pub fn first(&self, class: Id) -> Id {
        self.facts(class).forms[0]
    }

    /// Whether [`Forms::value`] can give a class's value.
    pub fn is_known(&self, class: Id) -> bool {
        self.facts(class).known_depth.is_some()
    }

    /// The value of a class that is a few cheap ops away from constants.
    pub fn value(&self, class: Id) -> Option<Array> {
        self.facts(class).known_depth?;
        let form = self.first(class);
        if let Some(array) = self.evaluated.borrow().get(&form) {
            return Some(array.clone());
        }
        let term = self.term(form);
        let operands: Vec<Array> =
            term.args.iter().map(|&arg| self.value(arg)).collect::<Option<_>>()?;
        let array = interpreter::apply(&term.op, &operands).ok()?;
        self.evaluated.borrow_mut().insert(form, array.clone());
        Some(array)
    }
}
