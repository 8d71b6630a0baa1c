//! Each op and its gradient as StableHLO.

use super::cases;
use super::devices::with_gradient;
use crate::language::support::{assert_close, exactly, graph, numbers, vector};
use crate::stablehlo::through_jax;
use gradloom::DType;
use gradloom_ir::Linalg::{Eigh, Householder, Lu, Svd};
use gradloom_ir::Op;

#[test]
fn values_and_gradients_in_f32_under_jax_are_those_of_f64() {
    let (mut cases, mut jobs, mut expected) = (cases::all(), Vec::new(), Vec::new());
    let has_no_form = |op: &Op| matches!(op, Op::Linalg(Lu | Householder | Eigh | Svd));
    cases.retain(|case| !case.ops().iter().any(has_no_form));
    for case in &cases {
        let (function, point) = (case.of_all(), vector(&case.of_all().point(0)));
        let single = point.cast(DType::F32).unwrap();
        jobs.push((graph([&single], |_, [x]| with_gradient(x, function.at(x))), vec![single]));
        expected.push(exactly([&point], |_, [x]| with_gradient(x, function.at(x))));
    }
    for ((case, results), expected) in cases.iter().zip(through_jax(&jobs)).zip(expected) {
        for (result, expected) in results.iter().zip(expected) {
            assert_close(&numbers(result), &numbers(&expected), 1e-4, case.name);
        }
    }
}
