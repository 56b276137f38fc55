//! Loads whichever vocabulary a model ships as a `tokenizers` pipeline.

mod config;
pub mod gguf;
mod merges;
mod original;
mod patterns;
mod sentencepiece;
mod tiktoken;

use std::path::Path;

use serde_json::Value;
use tokenizers::{
    ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

pub use config::TokenizerConfig;

use crate::{
    error::{Error, Result},
    small_file,
};

/// Also completes `config` with the tokens that the tokenizer's Python class names in its code.
pub fn load(folder: &Path, model_folder: &Path, config: &mut TokenizerConfig) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let Some(bytes) = small_file::read(&path)? else { return original::load(folder, config) };
    let mut tokenizer = Tokenizer::from_bytes(bytes).map_err(small_file::damaged(&path))?;
    // Training leaves these in some files; transformers ignores them unless asked.
    tokenizer.with_padding(None).with_truncation(None).map_err(small_file::damaged(&path))?;
    if is_rebuilt_as_llama(model_folder, &tokenizer, config)? {
        rebuild_as_llama(&mut tokenizer, config).map_err(small_file::damaged(&path))?;
    }
    if config.class() == "GPT2Tokenizer" {
        drop_digit_splitting(&mut tokenizer);
    }
    let added = config.added_tokens(&tokenizer);
    tokenizer.add_tokens(added).map_err(small_file::damaged(&path))?;
    Ok(tokenizer)
}

/// SmolLM2's tokenizer.json cuts at digits first, a step that transformers' `GPT2Tokenizer` leaves out.
/// It shows where several blanks precede a number.
fn drop_digit_splitting(tokenizer: &mut Tokenizer) {
    if let Some(PreTokenizerWrapper::Sequence(steps)) = tokenizer.get_pre_tokenizer()
        && let &[PreTokenizerWrapper::Digits(_), PreTokenizerWrapper::ByteLevel(bytes)] = steps.as_ref()
    {
        tokenizer.with_pre_tokenizer(Some(bytes));
    }
}

/// transformers' `LlamaTokenizer` takes its handling of spaces from the config, whatever tokenizer.json
/// says. Mistral's and Phi's models name that class too, but are exempt.
fn is_rebuilt_as_llama(folder: &Path, tokenizer: &Tokenizer, config: &TokenizerConfig) -> Result<bool> {
    let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
    if config.class() != "LlamaTokenizer" || !is_sentencepiece {
        return Ok(false);
    }
    let model = small_file::read_object(&folder.join("config.json"))?;
    Ok(!matches!(model.get("model_type").and_then(Value::as_str), Some("mistral" | "mixtral" | "phi3")))
}

fn rebuild_as_llama(tokenizer: &mut Tokenizer, config: &mut TokenizerConfig) -> tokenizers::Result<()> {
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let scheme = match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    tokenizer
        .with_normalizer(None::<NormalizerWrapper>)?
        .with_pre_tokenizer(Some(Metaspace::new(sentencepiece::SPACE, scheme, false)))
        .with_decoder(Some(sentencepiece::decoder(scheme != PrependScheme::Never)?));
    for (name, token) in [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")] {
        config.name_by_default(name, token);
    }
    Ok(())
}

/// The bytes of a token as a vocabulary spells it: `<0xE6>`, or a character for each byte.
pub fn spelled_bytes(spelling: &str) -> Vec<u8> {
    let hex = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        return vec![byte];
    }
    let alphabet = tiktoken::byte_alphabet();
    let bytes =
        spelling.chars().map(|c| alphabet.iter().position(|&known| known == c).map(|byte| byte as u8));
    bytes.collect::<Option<_>>().unwrap_or_else(|| spelling.into())
}

pub fn unencodable(cause: tokenizers::Error) -> Error {
    Error::InvalidInput(format!("the tokenizer cannot encode the prompt: {cause}"))
}
