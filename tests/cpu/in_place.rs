//! Replacing some rows of a parameter where it lies, as a KV cache needs.

use super::cpu;
use gradloom::DType::{F32, I32};
use gradloom::{Combine, Numerics, Parameter, Program, Result, Tensor, trace};

const ROWS: usize = 1000;

/// Sets a row to `x`, which must be positive, and gives the sum of the new table.
fn set_row(table: &Parameter) -> Result<Program> {
    let graph = trace(|t| {
        let x = t.input("x", F32, []);
        t.assert(x.greater(0.0), x, "it is not positive");
        let new = t.parameter(table).put(0, t.input("row", I32, [1]), x, Combine::Replace);
        t.update(table, new);
        t.output("sum", new.sum(..));
    })?;
    graph.compile(&cpu("portable", 2), Numerics::default())
}

fn run(program: &Program, row: i32, x: f32) -> Result<f32> {
    let inputs = [("x", &Tensor::scalar(x)), ("row", &Tensor::new(&[row], [1])?)];
    program.run(inputs)?.get("sum")?.to_scalar()
}

#[test]
fn the_table_takes_its_memory_once_and_earlier_handles_keep_their_values() -> Result<()> {
    let table = Parameter::new("table", Tensor::full(F32, [ROWS, 100], 0.0)?);
    let program = set_row(&table)?;
    assert!(program.plan().peak_bytes() < ROWS * 100 * 4 * 3 / 2, "{}", program.plan());
    assert_eq!([run(&program, 1, 1.0)?, run(&program, 2, 2.0)?], [100.0, 300.0]);
    let earlier = table.get()?;
    assert_eq!(run(&program, 1, 5.0)?, 700.0);
    assert_eq!(earlier.to_vec::<f32>()?.iter().sum::<f32>(), 300.0);
    Ok(())
}

#[test]
fn a_failed_run_and_a_check_leave_it_as_it_was() -> Result<()> {
    let table = Parameter::new("table", Tensor::full(F32, [ROWS, 100], 0.0)?);
    let program = set_row(&table)?;
    run(&program, 1, 1.0)?;
    assert!(run(&program, 2, -1.0).is_err());
    let inputs = [("x", &Tensor::scalar(7f32)), ("row", &Tensor::new(&[3], [1])?)];
    assert!(program.check(inputs)?.passed());
    assert_eq!(table.get()?.to_vec::<f32>()?.iter().sum::<f32>(), 100.0);
    Ok(())
}
