//! A saved graph with every op, as a user may have stored one.

use crate::language::support::numbers;
use gradloom::files::read_tensors;
use gradloom::{Device, Graph, Numerics, Result, Target, grad, trace};
use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/language/fixtures").join(name)
}

/// The graph's outputs, and the gradient of all its floats, which follows its custom rules.
fn with_gradient(stored: &Graph) -> Result<Graph> {
    trace(|t| {
        let (name, dtype, shape) = stored.inputs().next().unwrap();
        let x = t.input(name, dtype, shape);
        let outputs = t.call(stored, [(name, x)]);
        outputs.iter().for_each(|(name, y)| t.output(name, y));
        let sums = outputs.iter().filter(|(_, y)| y.dtype() == dtype).map(|(_, y)| (y * y).sum(..));
        t.output("gradient", grad(sums.reduce(|a, b| a + b).unwrap(), x));
    })
}

/// The files stand for users' files, so they are never written again. The answers are those of the
/// graph that was saved.
fn assert_same_bits(stored: &Graph, answers: &str) -> Result<()> {
    let answers = read_tensors(fixture(answers))?;
    let program = with_gradient(stored)?.compile(&Device::reference(), Numerics::Exact)?;
    let outputs = program.run([("x", &answers["x"])])?;
    assert_eq!(outputs.iter().count(), answers.len() - 1);
    for (name, result) in outputs.iter() {
        assert_eq!(
            (result.shape(), result.to_bytes()?),
            (answers[name].shape(), answers[name].to_bytes()?),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn a_stored_graph_of_version_1_gives_the_bits_that_it_gave() -> Result<()> {
    let stored = Graph::load(fixture("version_1.gradloom"))?;
    assert_same_bits(&stored, "answers.safetensors")?;
    assert_eq!(numbers(&stored.parameters().next().unwrap().get()?), [42.0]);
    Ok(())
}

/// Version 1 had an op for each result of the delta rule and of attention. This graph has them
/// batched, alone and in rules.
#[test]
fn so_does_one_with_an_op_for_each_result_and_it_is_saved_again_as_version_2() -> Result<()> {
    let stored = Graph::load(fixture("version_1_parts.gradloom"))?;
    assert_same_bits(&stored, "answers_parts.safetensors")?;
    let plan = stored.plan(Target::Subgroups, Numerics::default())?.to_string();
    assert_eq!(plan.matches("delta_rule+delta_rule_state").count(), 2, "{plan}");

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("graph");
    stored.save(&path)?;
    assert!(std::fs::read_to_string(&path).unwrap().starts_with("gradloom 2\n"));
    assert_same_bits(&Graph::load(&path)?, "answers_parts.safetensors")
}

#[test]
fn so_does_one_of_version_2_with_its_loops_and_branches() -> Result<()> {
    assert_same_bits(&Graph::load(fixture("version_2.gradloom"))?, "answers_2.safetensors")
}
