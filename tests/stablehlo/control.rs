//! Loops and branches at their edges. The table of ops has the ordinary ones.

use super::through_jax;
use crate::language::support::{floats, graph, numbers, run};
use gradloom::{Device, Numerics};

#[test]
fn loops_that_are_empty_unbounded_batched_or_asserted_give_what_the_interpreter_does() {
    let x = floats(&[1.0, 30.0, 200.0]);
    let graph = graph([&x], |t, [x]| {
        let (unchanged, no_rows) = t.for_loop(0, x, x.slice(0, ..0), |x, one| (x + one, x));
        let (_, empty_rows) = t.for_loop(2, x, (), |x, ()| (x, x.slice(0, ..0)));
        let doubled = |bound| {
            t.vmap(x, |x| {
                t.while_loop(
                    bound,
                    x,
                    |x| x.less(100.0),
                    |x| {
                        t.assert(x.less(100.0), x, "it has ended");
                        t.cond(x.less(8.0), || x * 4.0, || x * 2.0)
                    },
                )
            })
        };
        [unchanged, no_rows, empty_rows, doubled(None), doubled(Some(3))]
    });
    let expected = run(&graph, &Device::reference(), Numerics::Exact, &[&x]);
    assert_eq!(numbers(&expected[3]), [128.0, 120.0, 200.0]);
    for (result, expected) in through_jax(&[(graph, vec![x])])[0].iter().zip(&expected) {
        assert_eq!(numbers(result), numbers(expected));
    }
}
