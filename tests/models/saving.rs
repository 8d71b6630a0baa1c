//! What saving keeps, and what becomes of each of a checkpoint's tensors.

use super::heads::{Tensors, checkpoint, configs, part};
use super::{assert_refused, fixture, logits, model, prompt};
use gradloom::files::{read_tensors, write_tensors};
use gradloom::models::{Checkpoint, Model};
use gradloom::nn::{BatchNorm, LayerNorm, Linear};
use gradloom::optim::Optimiser;
use gradloom::{DType, Result, Tensor};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use tempfile::tempdir;

const CLASSIFIER: &str = "BertForSequenceClassification";

/// The files under `folder`, by their names within it.
fn files(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        match folder.join(&name) {
            inner if inner.is_dir() => {
                names.extend(files(&inner).iter().map(|file| format!("{name}/{file}")))
            }
            _ => names.push(name),
        }
    }
    names.sort();
    names
}

/// Each config and each weight in `folder`, in a form that compares.
fn contents(folder: &Path) -> BTreeMap<String, Json> {
    let mut contents = BTreeMap::new();
    for name in files(folder) {
        if name.ends_with("config.json") {
            contents.insert(
                name.clone(),
                serde_json::from_slice(&fs::read(folder.join(name)).unwrap()).unwrap(),
            );
        } else if name.starts_with("model") && name.ends_with(".safetensors") {
            for (name, tensor) in read_tensors(folder.join(name)).unwrap() {
                contents.insert(
                    name,
                    json!([tensor.dtype().to_string(), tensor.shape(), tensor.to_bytes().unwrap()]),
                );
            }
        }
    }
    contents
}

/// The classifier's checkpoint as that of a masked language model, after a `change` to its tensors.
fn encoder(change: impl FnOnce(&mut Tensors)) -> Result<Model> {
    let (mut config, mut tensors) =
        (configs()[CLASSIFIER].clone(), part(&format!("{CLASSIFIER}/weights/")));
    config["architectures"] = json!(["BertForMaskedLM"]);
    change(&mut tensors);
    Model::load(&Checkpoint::new(&config.to_string(), tensors)?)
}

#[test]
fn saving_over_shards_a_vision_tower_or_gliner_keeps_every_tensor_and_config() -> Result<()> {
    for name in ["llama", "qwen3_5", "gliner", "gemma3", "qwen3_moe"] {
        let folder = tempdir().unwrap();
        for file in files(&fixture(name)) {
            let copy = folder.path().join(&file);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(fixture(name).join(file), copy).unwrap();
        }
        let loaded = Model::load(&Checkpoint::open(&folder)?)?;
        // The second time, the files that it reads from are gone.
        for _ in 0..2 {
            loaded.save(&folder)?;
            assert!(contents(folder.path()) == contents(&fixture(name)), "{name}");
        }
        let weights = Vec::from_iter(
            files(folder.path()).into_iter().filter(|file| file.starts_with("model")),
        );
        assert_eq!(weights, ["model.safetensors"]);
        assert_eq!(
            logits(&Model::load(&Checkpoint::open(&folder)?)?, &prompt(3)),
            logits(&model(name), &prompt(3))
        );
    }
    Ok(())
}

#[test]
fn a_tuned_model_is_saved_with_its_changes_under_the_checkpoints_names() -> Result<()> {
    const TABLE: &str = "bert.embeddings.word_embeddings.weight";
    const COPY: &str = "cls.predictions.decoder.weight";
    let tuned = encoder(|tensors| {
        let scale = tensors.remove("bert.embeddings.LayerNorm.weight").unwrap();
        tensors.insert("bert.embeddings.LayerNorm.gamma".into(), scale);
        tensors.insert(COPY.into(), tensors[TABLE].clone());
        tensors.insert(
            "bert.embeddings.LayerNorm.bias".into(),
            Tensor::new(&[0.1f64; 8], [8]).unwrap(),
        );
    })?;
    tuned.weights().get(TABLE)?.set(Tensor::full(DType::F16, [12, 8], 3.0)?)?;
    tuned
        .weights()
        .get("bert.embeddings.LayerNorm.weight")?
        .set(Tensor::new(&[0.3f32; 8], [8])?)?;
    let folder = tempdir().unwrap();
    tuned.save(&folder)?;

    let saved = read_tensors(folder.path().join("model.safetensors"))?;
    let original = part(&format!("{CLASSIFIER}/weights/"));
    assert_eq!(saved.len(), original.len() + 1);
    assert_eq!(saved["bert.embeddings.LayerNorm.gamma"].to_vec::<f32>()?, [0.3; 8]);
    assert_eq!(saved["bert.embeddings.LayerNorm.bias"].to_vec::<f64>()?, [0.1; 8]);
    assert_eq!(saved[COPY].cast(DType::F32)?.to_vec::<f32>()?, [3.0; 96]);
    for name in ["bert.pooler.dense.weight", "classifier.weight"] {
        assert_eq!(saved[name].to_bytes()?, original[name].to_bytes()?);
    }
    Ok(())
}

#[test]
fn a_tied_head_that_is_stored_twice_stays_tied_after_training() -> Result<()> {
    let (folder, table) = (tempdir().unwrap(), "model.embed_tokens.weight");
    model("llama").save(&folder)?;
    let path = folder.path().join("model.safetensors");
    let mut tensors = read_tensors(&path)?;
    tensors.insert("lm_head.weight".into(), tensors[table].clone());
    write_tensors(&path, tensors.iter().map(|(name, tensor)| (&**name, tensor)))?;

    let tuned = Model::load(&Checkpoint::open(&folder)?)?;
    assert!(tuned.inventory().unused().is_empty());
    tuned.weights().get(table)?.set(Tensor::normal([40, 32], 0.2, 1)?.cast(DType::BF16)?)?;
    tuned.save(&folder)?;
    assert_eq!(read_tensors(&path)?.len(), tensors.len());
    assert_eq!(
        logits(&Model::load(&Checkpoint::open(&folder)?)?, &prompt(3)),
        logits(&tuned, &prompt(3))
    );
    Ok(())
}

#[test]
fn a_name_that_misses_the_checkpoints_by_a_prefix_is_refused() -> Result<()> {
    for model in [encoder(|_| ())?, Model::load(&checkpoint(CLASSIFIER, json!({})))?] {
        let layer = |name: &str, outputs| Linear::new(&model.weights().at(name), 8, outputs);
        assert_refused(layer("pooler.dense", 8), "but it has \"bert.pooler.dense.weight\"");
        assert_refused(layer("model.pooler.dense", 8), "but it has \"bert.pooler.dense.weight\"");
        assert_refused(layer("bert.classifier", 3), "but it has \"classifier.weight\"");
        layer("new.classifier", 5)?;
        layer("head.dense", 8)?;
        layer("subclassifier", 3)?;
    }
    Ok(())
}

#[test]
fn the_inventory_follows_the_layers_that_are_added() -> Result<()> {
    let model = encoder(|_| ())?;
    let pooler = ["bert.pooler.dense.bias", "bert.pooler.dense.weight"];
    let classifier = ["classifier.bias", "classifier.weight"];
    assert_eq!(model.inventory().unused(), [pooler, classifier].concat());
    assert_eq!(model.inventory().loaded().len(), model.weights().all().len());
    assert!(model.inventory().seeded().is_empty());

    Linear::new(&model.weights().at("bert.pooler.dense"), 8, 8)?;
    Linear::new(&model.weights().at("new"), 8, 2)?;
    let inventory = model.inventory();
    assert_eq!(inventory.unused(), classifier);
    assert_eq!(inventory.seeded(), ["new.bias", "new.weight"]);
    assert!(inventory.loaded().iter().any(|name| name == pooler[1]));

    let seeded = Model::seeded(&configs()[CLASSIFIER].to_string(), 0)?;
    assert_eq!(seeded.inventory().seeded().len(), seeded.weights().all().len());
    Ok(())
}

#[test]
fn an_added_layer_gets_its_buffers_and_its_norms_of_older_names_from_the_checkpoint() -> Result<()>
{
    let model = encoder(|tensors| {
        for name in ["head.running_mean", "cls.LayerNorm.gamma"] {
            tensors.insert(name.into(), Tensor::new(&[5f32; 2], [2]).unwrap());
        }
    })?;
    BatchNorm::new(&model.weights().at("head"), 2)?;
    LayerNorm::new(&model.weights().at("cls.LayerNorm"), 2)?;
    for name in ["head.running_mean", "cls.LayerNorm.weight"] {
        assert_eq!(model.weights().get(name)?.get()?.to_vec::<f32>()?, [5.0; 2], "{name}");
    }
    Ok(())
}

/// Such a file is what training a classifier's checkpoint left, while its head was not loaded.
#[test]
fn a_training_checkpoint_without_the_head_opens_and_leaves_the_head_alone() -> Result<()> {
    let (folder, name) = (tempdir().unwrap(), "bert.embeddings.LayerNorm.bias");
    let path = folder.path().join("checkpoint");
    let headless = Model::load(&checkpoint(CLASSIFIER, json!({"architectures": null})).widened())?;
    headless.weights().get(name)?.set(Tensor::new(&[2f32; 8], [8])?)?;
    Optimiser::adamw(0.1).build(headless.weights())?.save_checkpoint(&path)?;

    let model = Model::load(&checkpoint(CLASSIFIER, json!({})).widened())?;
    let values = |name| model.weights().get(name)?.get()?.to_vec::<f32>();
    let head = values("classifier.weight")?;
    Optimiser::adamw(0.1).build(model.weights())?.load_checkpoint(&path)?;
    model.weights().load(&path)?;
    assert_eq!((values(name)?, values("classifier.weight")?), (vec![2.0; 8], head));
    Ok(())
}
