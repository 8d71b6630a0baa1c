//! The pre-tokenizers of byte-level BPE, which a GGUF file gives only by name.

use tokenizers::models::bpe::Vocab;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

/// How a family of models splits a text into words.
pub(super) struct Splitting {
    /// Its values of `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    /// Regular expressions, each as its alternatives. Each splits the words of the one before.
    patterns: &'static [&'static [&'static str]],
    /// Whether a word in the vocabulary is one token, whatever the merges say.
    pub takes_whole_words: bool,
    /// Whether a text starts with `bos`, if the file does not say.
    pub adds_start: bool,
}

const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
const WORD: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const LINE_BREAKS: &str = r"\s*[\r\n]+";
/// The last space before a word is left to that word.
const SPACES: &str = r"\s+(?!\S)|\s+";

const GPT_2: &[&str] =
    &["'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", SPACES];
const LLAMA_3: &[&str] = &[CONTRACTION, WORD, r"\p{N}{1,3}", SIGNS, LINE_BREAKS, SPACES];
const QWEN_2: &[&str] = &[CONTRACTION, WORD, DIGIT, SIGNS, LINE_BREAKS, SPACES];
/// Combining marks belong to words.
const QWEN_3_5: &[&str] = &[
    CONTRACTION,
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    LINE_BREAKS,
    SPACES,
];
/// A capital starts a word. To llama.cpp, a letter outside ASCII is of both cases.
const TEKKEN: &[&str] = &[
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*",
    DIGIT,
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    LINE_BREAKS,
    SPACES,
];

const SPLITTINGS: &[Splitting] = &[
    Splitting::by(&[GPT_2], &["gpt-2", "phi-2", "mpt", "olmo", "exaone4"]),
    Splitting::by(&[&[DIGIT], GPT_2], &["smollm", "starcoder", "refact", "command-r", "exaone"]),
    Splitting::by(&[LLAMA_3], &["dbrx", "smaug-bpe"]),
    Splitting::by(&[QWEN_2], &["qwen2", "deepseek-r1-qwen", "stablelm2"]),
    Splitting::by(&[QWEN_3_5], &["qwen35"]),
    Splitting {
        takes_whole_words: true,
        adds_start: true,
        ..Splitting::by(&[LLAMA_3], &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"])
    },
    Splitting {
        takes_whole_words: true,
        adds_start: true,
        ..Splitting::by(&[TEKKEN], &["tekken"])
    },
];

impl Splitting {
    const fn by(
        patterns: &'static [&'static [&'static str]],
        names: &'static [&'static str],
    ) -> Splitting {
        Splitting { names, patterns, takes_whole_words: false, adds_start: false }
    }

    pub fn named(name: &str) -> Result<&'static Splitting, String> {
        SPLITTINGS.iter().find(|splitting| splitting.names.contains(&name)).ok_or_else(|| {
            let known = Vec::from_iter(SPLITTINGS.iter().flat_map(|splitting| splitting.names));
            format!("tokenizer.ggml.pre {name:?} is not supported, only {known:?}")
        })
    }

    /// From a text to words, with a character for each byte.
    pub fn steps(&self, vocabulary: &Vocab) -> tokenizers::Result<Sequence> {
        let mut steps: Vec<PreTokenizerWrapper> = Vec::new();
        for alternatives in self.patterns {
            let pattern = SplitPattern::Regex(alternatives.join("|"));
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        steps.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());

        // A byte without a token is dropped, as some control characters are by SmolLM. In
        // llama.cpp, nothing merges across it.
        let missing = ByteLevel::alphabet()
            .into_iter()
            .filter(|byte| !vocabulary.contains_key(&byte.to_string()));
        let class = String::from_iter(missing.map(|byte| format!(r"\x{{{:x}}}", u32::from(byte))));
        if !class.is_empty() {
            let pattern = SplitPattern::Regex(format!("[{class}]"));
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Removed, false)?.into());
        }
        Ok(Sequence::new(steps))
    }
}
