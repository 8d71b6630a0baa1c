//! Architectures that users define.

use super::decoding::{assert_matches_a_full_pass, decoder};
use super::{VOCABULARY, assert_refused, generate};
use gradloom::models::{Generation, LanguageModel, Model, Pass};
use gradloom::nn::{Embedding, Linear, Weights};
use gradloom::{Backend, Result, Value};

/// Shorter than a padded piece of a prompt.
const CONTEXT: usize = 14;
const WIDTH: usize = 8;

/// One layer of attention twice, the second time within `window`.
struct Twice {
    words: Embedding,
    positions: Embedding,
    project: Linear,
    window: usize,
}

impl LanguageModel for Twice {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        let x = self.words.forward(pass.ids()) + self.positions.forward(pass.positions());
        let [query, key, value] = self.project.forward(x).unsqueeze(1).split(-1);
        let x = x + pass.attend(query, key, value).squeeze(1);
        let [query, key, value] = self.project.forward(x).unsqueeze(1).split(-1);
        x + pass.attend_within(self.window, query, key, value).squeeze(1)
    }

    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        hidden.linear(self.words.weight())
    }
}

fn twice(vocabulary: usize, window: usize) -> Result<Model> {
    let weights = Weights::seeded(0);
    let network = Twice {
        words: Embedding::new(&weights.at("words"), VOCABULARY, WIDTH)?,
        positions: Embedding::new(&weights.at("positions"), CONTEXT, WIDTH)?,
        project: Linear::new(&weights.at("project"), WIDTH, 3 * WIDTH)?,
        window,
    };
    Model::custom(network, &weights, vocabulary, CONTEXT)
}

#[test]
fn it_decodes_as_its_full_pass_up_to_the_end_of_its_context() -> Result<()> {
    let model = twice(VOCABULARY, 3)?;
    assert_eq!(model.cache_bytes(CONTEXT)?, 2 * 2 * CONTEXT * WIDTH * 4);
    assert_matches_a_full_pass(&model, &mut decoder(&model, Backend::Cpu), 5, CONTEXT - 5);
    Ok(())
}

#[test]
fn mistakes_in_it_are_named() -> Result<()> {
    let write = |model: Model| generate(&model, &[1], &Generation::new(1));
    assert_refused(write(twice(41, 3)?), "it must give f32[1, 1, 41]");
    assert_refused(write(twice(VOCABULARY, 0)?), "a window must hold at least one token");
    assert_refused(twice(0, 3), "vocabulary_size is 0");
    assert_refused(twice(VOCABULARY, 3)?.save(tempfile::tempdir().unwrap()), "save its weights");
    Ok(())
}
