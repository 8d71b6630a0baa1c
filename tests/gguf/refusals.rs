//! Files that are damaged, or that ask for what is not supported.

use super::{SPLITS, VOCABULARY, answer, file, fixture, load, logits};
use crate::training::assert_refused;
use gradloom::models::{Checkpoint, Model};
use gradloom::{Backend, Result};
use std::fs;
use tempfile::{NamedTempFile, TempDir};

/// Where a header has its version, its count of tensors, its count of keys, and its first key.
const VERSION: usize = 4;
const TENSORS: usize = 8;
const KEYS: usize = 16;
const FIRST_KEY: usize = 24;

/// The bytes of a fixture, to be changed.
#[derive(Clone)]
struct Edited(Vec<u8>);

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A value of each of these kinds is its type's number, and then its bytes.
fn integer(value: u32) -> Vec<u8> {
    [4, value].map(u32::to_le_bytes).concat()
}

fn float(value: f32) -> Vec<u8> {
    [6, value.to_bits()].map(u32::to_le_bytes).concat()
}

fn string(value: &str) -> Vec<u8> {
    [&8u32.to_le_bytes()[..], &text(value)].concat()
}

impl Edited {
    fn new(name: &str) -> Edited {
        Edited(fs::read(file(name)).unwrap())
    }

    fn at(mut self, offset: usize, bytes: &[u8]) -> Edited {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// The offset after a key or a tensor's name.
    fn end_of(&self, name: &str) -> usize {
        let name = text(name);
        self.0.windows(name.len()).position(|own| own == name).unwrap() + name.len()
    }

    /// With other `bytes`, so many after a key or a tensor's name.
    fn after(self, name: &str, skipped: usize, bytes: &[u8]) -> Edited {
        let offset = self.end_of(name) + skipped;
        self.at(offset, bytes)
    }

    /// The names must be equally long.
    fn renamed(self, old: &str, new: &str) -> Edited {
        let offset = self.end_of(old) - old.len();
        self.at(offset, new.as_bytes())
    }

    /// With one more key, and another that keeps the data aligned.
    fn with(mut self, key: &str, value: &[u8]) -> Edited {
        let mut added = [&text(key), value, &text(&format!("note.{key}"))].concat();
        let length = added.len() + string("").len();
        added.extend(string(&" ".repeat(length.next_multiple_of(32) - length)));
        self.0.splice(FIRST_KEY..FIRST_KEY, added);
        self.0[KEYS] += 2;
        self
    }

    /// The file has no extension, as those in Ollama's store have none.
    fn load(&self) -> Result<Model> {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, &self.0).unwrap();
        load(&file)
    }
}

#[test]
fn what_is_not_supported_is_named() {
    let llama = || Edited::new("llama");
    // A matrix's entry has the number of its axes and two lengths before its type.
    let of_type = |number: u32| llama().after("blk.0.attn_v.weight", 20, &number.to_le_bytes());
    let cases = [
        (llama().after("general.architecture", 0, &string("mamba")), "architecture \"mamba\""),
        (llama().with("general.type", &string("adapter")), "general.type is \"adapter\""),
        (of_type(11), "\"blk.0.attn_v.weight\", type Q3_K is not supported"),
        (of_type(999), "type 999 is not supported"),
        (llama().with("llama.expert_count", &integer(8)), "llama.expert_count = 8"),
        (llama().with("llama.attention.scale", &float(0.5)), "llama.attention.scale = 0.5"),
        (llama().with("llama.pooling_type", &integer(1)), "llama.pooling_type = 1"),
        (llama().with("llama.rope.scaling.type", &string("ntk")), "scaling.type \"ntk\""),
        (llama().with("llama.rope.scaling.type", &string("yarn")), "with tensors of factors"),
        (llama().with("llama.rope.dimension_count", &integer(4)), "dimension_count = 4"),
        (llama().after("llama.attention.value_length", 0, &integer(4)), "value_length 4"),
        (Edited::new("qwen3").with("qwen3.rope.scaling.attn_factor", &float(2.0)), "attn_factor"),
        (llama().renamed("blk.0.ffn_up.bias", "blk.0.ffn_up.lora"), "\"blk.0.ffn_up.lora\" is not"),
        (llama().renamed("blk.0.ffn_up.bias", "blk.7.ffn_up.bias"), "up_proj.bias\" is missing"),
        (
            Edited::new("gemma3").after("gemma3.block_count", 0, &integer(5)),
            "\"blk.5.attn_norm.weight\" has no place",
        ),
        (
            llama().after("llama.feed_forward_length", 0, &integer(64)),
            "\"blk.0.ffn_down.weight\" is f32[32, 32], but",
        ),
        (llama().renamed("llama.block_count", "other.block_count"), "no llama.block_count"),
        (llama().after("llama.rope.freq_base", 0, &float(f32::NAN)), "in llama.rope.freq_base"),
        (
            Edited::new("qwen35").after("qwen35.ssm.group_count", 0, &integer(4)),
            "does not fit the heads",
        ),
    ];
    for (edited, cause) in cases {
        assert_refused(edited.load(), cause);
    }
}

#[test]
fn settings_and_layers_that_change_nothing_are_accepted() -> Result<()> {
    let usual = logits(&load(file("qwen3"))?, Backend::Cpu)?;
    let noted = (Edited::new("qwen3").with("qwen3.expert_count", &integer(0)))
        .with("qwen3.rope.scaling.type", &string("none"))
        .with("qwen3.rope.scaling.factor", &float(4.0));
    assert_eq!(logits(&noted.load()?, Backend::Cpu)?, usual);

    let drafting = Edited::new("qwen35").with("qwen35.nextn_predict_layers", &integer(1)).load()?;
    let inventory = drafting.inventory();
    assert!(!inventory.loaded().iter().any(|name| name.starts_with("model.layers.1.")));
    Ok(())
}

#[test]
fn a_llama_with_a_window_sees_only_that() -> Result<()> {
    let windowed = Edited::new("floats").with("llama.attention.sliding_window", &integer(8));
    let got = logits(&windowed.load()?, Backend::Cpu)?;
    let whole = answer("floats").to_vec::<f32>()?;
    let differs = got.iter().zip(&whole).position(|(got, whole)| (got - whole).abs() > 1e-4);
    assert_eq!(differs.map(|at| at / VOCABULARY), Some(8));
    Ok(())
}

#[test]
fn a_damaged_header_is_refused_by_its_cause() {
    let llama = || Edited::new("llama");
    let huge = &(u64::MAX / 2).to_le_bytes();
    let matrix = "blk.0.attn_v.weight";
    let cases = [
        (llama().at(VERSION, &[1]), "GGUF version 1 is not supported"),
        (llama().at(VERSION, &3u32.to_be_bytes()), "big-endian"),
        (llama().at(TENSORS, huge), "tensors, and the limit is"),
        (llama().at(KEYS, huge), "keys, and the limit is"),
        (llama().at(FIRST_KEY, huge), "claims a string of"),
        (llama().after("tokenizer.ggml.tokens", 8, huge), "claims an array of"),
        (llama().after("tokenizer.ggml.tokens", 4, &[9]), "arrays of arrays"),
        (llama().after("llama.block_count", 0, &[77]), "unknown type 77"),
        (llama().with("llama.block_count", &integer(1)), "\"llama.block_count\" twice"),
        (llama().with("general.alignment", &integer(0)), "no power of two"),
        (llama().after(matrix, 0, &[200]), "claims 200 axes"),
        (llama().after(matrix, 4, huge), "impossible shape"),
        (llama().after(matrix, 4, &[0]), "impossible shape"),
        (llama().after(matrix, 4, &[31]), "not whole blocks of 32"),
        (llama().after(matrix, 24, &[0; 8]), "overlaps another"),
        (llama().after(matrix, 24, &[1]), "does not start at a multiple of 32"),
        (llama().after(matrix, 31, &[0xff]), "cut short"),
        (llama().renamed(matrix, "blk.0.attn_k.weight"), "\"blk.0.attn_k.weight\" twice"),
    ];
    for (edited, cause) in cases {
        assert_refused(edited.load(), cause);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let Edited(bytes) = Edited::new("llama");
    // The last tensor may be followed by padding.
    for length in (VERSION..bytes.len() - 32).step_by(61) {
        assert_refused(Edited(bytes[..length].into()).load(), "cut short");
    }
}

#[test]
fn a_file_of_another_kind_is_named() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(Checkpoint::open(&path), "not a GGUF file, but a Git LFS pointer");
}

#[test]
fn a_split_model_needs_each_file_under_its_own_name() {
    let folder = TempDir::new().unwrap();
    let copy = |from: &str, to: &str| {
        fs::copy(fixture(from), folder.path().join(to)).unwrap();
        Checkpoint::open(folder.path().join(SPLITS[0]))
    };
    assert_refused(copy(SPLITS[0], SPLITS[0]), SPLITS[1]);
    assert_refused(copy(SPLITS[2], SPLITS[1]), "by its header it is file 3 of 3");
    assert_refused(copy(SPLITS[1], SPLITS[1]), SPLITS[2]);
    assert!(copy(SPLITS[2], SPLITS[2]).is_ok());
    assert!(copy(SPLITS[0], "renamed.gguf").is_ok());
    let renamed = Checkpoint::open(folder.path().join("renamed.gguf"));
    assert_refused(renamed, "its name must end in -00001-of-00003.gguf");
}

#[test]
fn weights_are_read_when_they_are_used_and_not_from_a_changed_file() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::copy(file("qwen3"), &path).unwrap();
    let model = load(&path)?;
    fs::File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
    assert_refused(logits(&model, Backend::Cpu), "cut short after it was opened");
    Ok(())
}
