//! Families that ship a bare vocabulary and keep the rest in Python code, which is never run.

use std::path::Path;

use tokenizers::{AddedToken, Tokenizer, normalizers::NFC, processors::template::TemplateProcessing};

use super::{config::TokenizerConfig, patterns, sentencepiece, tiktoken};
use crate::{
    error::{Error, Result},
    small_file,
};

const GLM_MASKS: [&str; 3] = ["[MASK]", "[gMASK]", "[sMASK]"];
const GLM_ROLES: [&str; 4] = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"];

type Build = fn(&[u8], &TokenizerConfig) -> tokenizers::Result<Tokenizer>;

pub fn load(folder: &Path, config: &mut TokenizerConfig) -> Result<Tokenizer> {
    let (file_name, build, end_token): (_, Build, _) = match config.class() {
        "ChatGLMTokenizer" => ("tokenizer.model", chatglm, "</s>"),
        "ChatGLM4Tokenizer" => ("tokenizer.model", glm4, "<|endoftext|>"),
        "QWenTokenizer" => ("qwen.tiktoken", qwen, "<|endoftext|>"),
        "TikTokenTokenizer" => ("tiktoken.model", kimi, "[EOS]"),
        _ => {
            let problem = "there is no tokenizer.json; copy it from the model that this one was made from, \
                           or write it with transformers' `AutoTokenizer.save_pretrained`";
            return Err(Error::checkpoint(folder, problem));
        }
    };
    config.name_by_default("eos_token", end_token);
    let path = folder.join(file_name);
    let missing = || Error::checkpoint(&path, "the vocabulary is missing; download it with the model");
    build(&small_file::read(&path)?.ok_or_else(missing)?, config).map_err(small_file::damaged(&path))
}

/// ChatGLM2 and 3. Their files do not tell them apart, so both get the roles that came with 3.
fn chatglm(bytes: &[u8], _: &TokenizerConfig) -> tokenizers::Result<Tokenizer> {
    let specials = [&GLM_MASKS[..], &["sop", "eop"], &GLM_ROLES].concat();
    // Those made of letters match only as whole words, or "people" would hold one.
    let token = |text: &str| AddedToken::from(text, true).single_word(text.chars().all(char::is_alphabetic));
    with_prefix(sentencepiece::parse(bytes, specials.into_iter().map(token).collect())?, ["[gMASK]", "sop"])
}

fn glm4(bytes: &[u8], _: &TokenizerConfig) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = tiktoken::parse(bytes, &patterns::gpt4(3))?;
    let media = ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"];
    let specials = [&["<|endoftext|>"][..], &GLM_MASKS, &["<sop>", "<eop>"], &GLM_ROLES, &media];
    append(&mut tokenizer, specials.concat())?;
    with_prefix(tokenizer, ["[gMASK]", "<sop>"])
}

fn qwen(bytes: &[u8], _: &TokenizerConfig) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = tiktoken::parse(bytes, &patterns::gpt4(1))?;
    tokenizer.with_normalizer(Some(NFC))?;
    append(&mut tokenizer, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])?;
    append(&mut tokenizer, (0..205).map(|index| format!("<|extra_{index}|>")))?;
    Ok(tokenizer)
}

/// 256 special tokens follow the others, and the config names some of them.
fn kimi(bytes: &[u8], config: &TokenizerConfig) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = tiktoken::parse(bytes, &patterns::kimi())?;
    let first = tokenizer.get_vocab_size(false);
    let name = |id: usize| {
        let listed =
            config.get("added_tokens_decoder").and_then(|all| all[id.to_string()]["content"].as_str());
        listed.map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned)
    };
    append(&mut tokenizer, (first..first + 256).map(name))?;
    Ok(tokenizer)
}

/// Gives special tokens the next ids.
fn append(
    tokenizer: &mut Tokenizer,
    tokens: impl IntoIterator<Item: Into<String>>,
) -> tokenizers::Result<()> {
    tokenizer.add_tokens(tokens.into_iter().map(|token| AddedToken::from(token, true))).map(drop)
}

/// Puts two tokens before every raw prompt.
fn with_prefix(mut tokenizer: Tokenizer, prefix: [&str; 2]) -> tokenizers::Result<Tokenizer> {
    let ids =
        prefix.iter().filter_map(|&token| Some((token, tokenizer.token_to_id(token)?))).collect::<Vec<_>>();
    let sequence = vec![prefix[0], prefix[1], "$A"];
    let processor = TemplateProcessing::builder().try_single(sequence)?.special_tokens(ids).build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(tokenizer)
}
