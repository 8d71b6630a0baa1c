//! Where Llama's SentencePiece tokenizer puts a space before a text.
//!
//! Many a `tokenizer.json` puts one after every special token. transformers overrides that file's
//! steps by the settings `legacy` and `add_prefix_space`, and models are trained with its tokens.

use super::settings::Settings;
use serde_json::json;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper, Tokenizer};

/// SentencePiece's sign for a space.
pub(super) const SPACE: char = '▁';

/// Gives a `LlamaTokenizer` the steps that its settings ask for, and leaves any other alone.
pub(super) fn apply_settings(
    tokenizer: &mut Tokenizer,
    settings: &Settings,
) -> tokenizers::Result<()> {
    if settings.class() != Some("LlamaTokenizer") {
        return Ok(());
    }
    // Mistral's models and some byte-level tokenizers name the class too, but keep their own steps.
    let steps = serde_json::to_string(&(tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()))?;
    if steps.contains("\"ByteLevel\"") || settings.model["model_type"] == "mistral" {
        return Ok(());
    }
    let adds_space = settings.tokenizer["add_prefix_space"] != false;
    let scheme = if !adds_space {
        PrependScheme::Never
    } else if settings.tokenizer["legacy"] == true {
        PrependScheme::Always
    } else {
        PrependScheme::First
    };
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new(SPACE, scheme, false)));
    tokenizer.with_decoder(Some(decoder(adds_space)?));
    Ok(())
}

/// From SentencePiece's tokens to text, without the space that was put before it.
pub(super) fn decoder(adds_space: bool) -> tokenizers::Result<DecoderWrapper> {
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if adds_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Ok(serde_json::from_value(json!({"type": "Sequence", "decoders": decoders}))?)
}
