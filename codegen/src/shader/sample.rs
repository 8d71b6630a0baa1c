//! Arithmetic on positions, carried out for each thread of one warp.

use super::index::Affine;
use super::{Kind, Operator, Ty};
use std::array::from_fn;

/// The threads whose loads coalesce.
pub const WARP: usize = 32;

/// A word or a bool in each thread.
pub type Sample = [u32; WARP];

/// The value of `sum`, given those of its atoms.
pub fn summed(sum: &Affine, atoms: &[Sample]) -> Sample {
    from_fn(|thread| {
        let terms = sum.terms.iter().zip(atoms);
        let terms = terms.map(|(term, atom)| (term.factor as u32).wrapping_mul(atom[thread]));
        terms.fold(sum.constant as u32, u32::wrapping_add)
    })
}

/// The result of `operator`, if it is one that positions and their tests are made with.
pub fn applied(operator: Operator, ty: Ty, args: &[Sample]) -> Option<Sample> {
    if !matches!(ty, Ty::Scalar(Kind::U32 | Kind::Bool)) {
        return None;
    }
    let binary: fn(u32, u32) -> u32 = match (operator, args) {
        (Operator::Library("opaque"), &[x]) => return Some(x),
        (Operator::Prefix("!"), &[x]) => return Some(x.map(|holds| holds ^ 1)),
        (Operator::Builtin("select"), &[no, yes, holds]) => {
            return Some(from_fn(|at| if holds[at] == 0 { no[at] } else { yes[at] }));
        }
        (Operator::Builtin("min"), _) => u32::min,
        (Operator::Builtin("max"), _) => u32::max,
        (Operator::Infix("+"), _) => u32::wrapping_add,
        (Operator::Infix("-"), _) => u32::wrapping_sub,
        (Operator::Infix("*"), _) => u32::wrapping_mul,
        (Operator::Infix("/"), _) => |a, b| a / b.max(1),
        (Operator::Infix("%"), _) => |a, b| a % b.max(1),
        (Operator::Infix("&"), _) => |a, b| a & b,
        (Operator::Infix("|"), _) => |a, b| a | b,
        (Operator::Infix("^"), _) => |a, b| a ^ b,
        (Operator::Infix("<"), _) => |a, b| (a < b).into(),
        (Operator::Infix("<="), _) => |a, b| (a <= b).into(),
        (Operator::Infix(">"), _) => |a, b| (a > b).into(),
        (Operator::Infix(">="), _) => |a, b| (a >= b).into(),
        (Operator::Infix("=="), _) => |a, b| (a == b).into(),
        (Operator::Infix("!="), _) => |a, b| (a != b).into(),
        _ => return None,
    };
    Some(from_fn(|thread| binary(args[0][thread], args[1][thread])))
}
