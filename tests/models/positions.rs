//! Positions that the user gives.

use super::heads::{checkpoint, configs, part};
use super::{assert_close, assert_refused, device, logits, model, output};
use gradloom::models::{Model, Tokens};
use gradloom::{Backend, Device, Numerics, Result, Tensor, trace};
use serde_json::json;

#[test]
fn every_family_gives_transformers_outputs_for_other_positions() -> Result<()> {
    let mut inputs = part("inputs/");
    inputs.insert("position_ids".into(), part("position_ids")[""].clone());
    let inputs = Vec::from_iter(inputs.iter().map(|(name, tensor)| (&**name, tensor)));
    let mut families = 0;
    for class in configs().keys() {
        let Some((_, wanted)) = part(&format!("{class}/placed/")).pop_first() else { continue };
        let model = Model::load(&checkpoint(class, json!({})))?;
        assert_close(&output(&model, &Device::reference(), &inputs), &wanted.to_vec()?, class);
        families += 1;
    }
    assert_eq!(families, 15);
    Ok(())
}

#[test]
fn one_row_of_positions_serves_a_batch_that_is_padded_on_the_left() -> Result<()> {
    let model = model("mistral");
    let ids = Tensor::new(&[0, 7, 8, 0, 3, 4], [2, 3])?;
    let mask = Tensor::new(&[0, 1, 1, 0, 1, 1], [2, 3])?;
    let positions = Tensor::new(&[-1, 0, 1], [1, 3])?;
    let inputs = [("input_ids", &ids), ("attention_mask", &mask), ("position_ids", &positions)];
    let padded = output(&model, &device(Backend::Cpu), &inputs);
    assert_close(&padded[4 * 40..], &logits(&model, &[3, 4]), "the second sequence");
    Ok(())
}

#[test]
fn positions_outside_a_table_or_of_another_shape_are_refused() -> Result<()> {
    let model = Model::load(&checkpoint("RobertaForTokenClassification", json!({})))?;
    assert_eq!(model.max_length(), 5);
    let ids = Tensor::new(&[3, 4], [1, 2])?;
    let [outside, short] = [Tensor::new(&[0, 8], [1, 2])?, Tensor::new(&[0], [1, 1])?];
    let graph = |positions| model.graph([("input_ids", &ids), ("position_ids", positions)]);
    assert_refused(graph(&outside), "position_ids holds 8");
    assert_refused(graph(&short), "position_ids is i32[1, 1]");

    let traced = |positions: &Tensor| {
        trace(|t| {
            let tokens = Tokens::new(t.constant(&ids)).positions(t.constant(positions));
            t.output("y", model.forward(tokens));
        })
    };
    assert_refused(traced(&short), "positions must be integers, shaped as the ids");
    let program = traced(&outside)?.compile(&Device::reference(), Numerics::default())?;
    assert_refused(program.run([]), "a position is none of the model's 8");
    Ok(())
}
