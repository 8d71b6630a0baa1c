//! Keeping in f32 the statistics of a norm that a model spells out in a half type.
//!
//! The square of any f16 above 256 overflows. So `x / sqrt(mean(x * x) + epsilon)`, taken node by
//! node, is zero for the large activations of a model such as T5. Gradloom's own norms, like ONNX
//! Runtime's CPU kernels, compute it in f32 and round once. The importer does the same, by
//! following a square through its sum and on to the product or quotient that applies it. Any other
//! reader gets the value rounded to the model's dtype.

use super::node::Node;
use crate::DType::{BF16, F16, F32};
use crate::Value;
use std::collections::HashMap;

/// How far a value has come through a norm.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// The squares of a tensor's elements.
    Squares,
    /// A sum of squares, or what is made from one for each row.
    Statistic,
    /// The tensor, scaled by its statistic.
    Applied,
}

/// The f32 form of each value that is part of a norm, by its name in the model.
#[derive(Default)]
pub struct Statistics<'a, 't> {
    wide: HashMap<&'a str, (Stage, Value<'t>)>,
}

impl<'a, 't> Statistics<'a, 't> {
    /// The stage of the node's result, if it is part of a norm in a half type.
    pub fn stage(&self, node: &Node<'a, 't>) -> Option<Stage> {
        let x = node.optional(0).filter(|x| matches!(x.dtype(), F16 | BF16))?;
        let names = &node.proto.input;
        let stage_of = |position: usize| Some(self.wide.get(&**names.get(position)?)?.0);
        let is_two = |exponent: Value<'t>| {
            node.folded(exponent)
                .is_some_and(|known| known.scalars().all(|value| value.to_f64() == 2.0))
        };
        let statistic =
            (0..names.len()).find(|&position| stage_of(position) == Some(Stage::Statistic));
        match (&*node.proto.op_type, statistic) {
            ("Pow", None) if node.optional(1).is_some_and(is_two) => Some(Stage::Squares),
            ("Mul", None) if names.first() == names.get(1) => Some(Stage::Squares),
            ("ReduceMean" | "ReduceSum", _) if stage_of(0) == Some(Stage::Squares) => {
                Some(Stage::Statistic)
            }
            ("ReduceSumSquare" | "ReduceL2", _) => Some(Stage::Statistic),
            ("Identity", _) => stage_of(0),
            // A converter to f16 leaves these where the model cast to f32 and back.
            ("Cast", _) if node.dtype("to") == Ok(Some(x.dtype())) => stage_of(0),
            ("Sqrt" | "Reciprocal" | "Clip" | "Unsqueeze" | "Reshape" | "Expand", Some(0)) => {
                Some(Stage::Statistic)
            }
            ("Add" | "Max" | "Pow" | "Mul" | "Div", Some(position)) => {
                let mut others = (0..names.len())
                    .filter(|&other| other != position)
                    .filter_map(|other| node.optional(other));
                let has_only_numbers = others.all(|other| other.ty().elements() == 1);
                let applies_it = matches!(&*node.proto.op_type, "Mul" | "Div");
                if has_only_numbers {
                    Some(Stage::Statistic)
                } else {
                    applies_it.then_some(Stage::Applied)
                }
            }
            _ => None,
        }
    }

    /// The inputs of such a node, with its floats in f32.
    pub fn widened_inputs(&self, node: &Node<'a, 't>) -> Vec<Option<Value<'t>>> {
        let widened = |(name, input): (&String, &Option<Value<'t>>)| match self.wide.get(&**name) {
            Some(&(_, wide)) => Some(wide),
            None => input.map(|x| if matches!(x.dtype(), F16 | BF16) { x.cast(F32) } else { x }),
        };
        node.proto.input.iter().zip(&node.inputs).map(widened).collect()
    }

    /// The stage and the f32 form of the value called `name`, if it is part of such a norm.
    pub fn get(&self, name: &str) -> Option<(Stage, Value<'t>)> {
        self.wide.get(name).copied()
    }

    /// Notes the f32 result of such a node.
    pub fn insert(&mut self, name: &'a str, stage: Stage, wide: Value<'t>) {
        if stage != Stage::Applied {
            self.wide.insert(name, (stage, wide));
        }
    }
}
