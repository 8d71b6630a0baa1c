//! What a form costs to run, in units of one element written to memory.

use super::language::Forms;
use egg::Id;
use gradloom_ir::{Composite, Op, Type};
use smallvec::SmallVec;

/// Starting a kernel.
const LAUNCH: i128 = 4096;
/// The arithmetic that takes as long as writing one element.
const FLOPS_PER_ELEMENT: f64 = 16.0;
/// A view or a leaf, which only adds to some kernel's indexing.
const INDEXING: i128 = 1;
/// Elementwise work on a dot's result, which happens in its registers.
const EPILOGUE: i128 = 4;

/// The cost of a form alone, without its operands.
pub(super) fn cost(forms: &Forms, form: Id) -> i128 {
    let term = forms.term(form);
    let ty = &forms.facts(form).ty;
    let is_dot = |&form: &Id| {
        matches!(
            forms.term(form).op,
            Op::Dot(_) | Op::Composite(Composite::Dense(..) | Composite::Quantised(_))
        )
    };
    match &term.op {
        op if op.is_view() || term.args.is_empty() => INDEXING,
        Op::Map(_) | Op::Composite(Composite::Gelu | Composite::GeluTanh)
            if term.args.iter().any(|&arg| forms.facts(arg).forms.iter().any(is_dot)) =>
        {
            EPILOGUE
        }
        op => {
            let operands: SmallVec<[&Type; 4]> =
                term.args.iter().map(|&arg| &forms.facts(arg).ty).collect();
            // The results of an op with several are what is launched and written.
            let launch = if op.has_results() { 0 } else { LAUNCH };
            launch + ty.elements() as i128 + (op.flops(&operands, ty) / FLOPS_PER_ELEMENT) as i128
        }
    }
}
