//! Ops that users define in the tensor language, and may give a shader.

use crate::control::list;
use crate::infer::require;
use crate::{Body, Scalar, Type};
use std::sync::Arc;

/// An op that means its `definition`, whose inputs are its operands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Defined {
    /// What messages call it.
    pub name: Arc<str>,
    /// A graph with one output.
    pub definition: Body,
    /// The text form leaves it out, so no file brings code to a GPU.
    pub shader: Option<Arc<OwnShader>>,
}

/// WGSL that a user wrote. It binds the operands in order, and then the result.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnShader {
    /// A module whose entry point is `main`.
    pub source: String,
    /// Along x and y.
    pub workgroups: [u32; 2],
    /// Its declared error, which is above zero.
    pub error: Scalar,
}

impl Defined {
    pub(crate) fn infer(&self, operands: &[&Type]) -> Result<Type, String> {
        let definition = &self.definition;
        let inputs = || definition.inputs().map(|(_, _, ty)| ty);
        require!(
            inputs().eq(operands.iter().copied()),
            "its definition takes ({})",
            list(inputs())
        );
        // Planning takes those apart before it meets any composite.
        require!(!definition.has_control(), "its definition has a loop or a branch");
        require!(!definition.has_effect(), "its definition has an assertion or a watch");
        match Vec::from_iter(definition.output_types())[..] {
            [result] => Ok(result.clone()),
            _ => Err("its definition must have one result".into()),
        }
    }
}
