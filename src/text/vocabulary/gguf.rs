//! The vocabulary in a GGUF file's keys.

use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, Tokenizer,
    models::bpe::{BPE, BpeBuilder, Vocab},
    normalizers::{NFC, Replace},
    pre_tokenizers::{byte_level::ByteLevel, digits::Digits, sequence::Sequence},
    processors::template::TemplateProcessing,
};

use super::{
    config::TokenizerConfig,
    patterns,
    sentencepiece::{self, CONTROL, NORMAL, Piece, UNKNOWN, UNUSED, USER_DEFINED},
    tiktoken,
};
use crate::{
    checkpoint::gguf::Vocabulary,
    error::{Error, Result},
    small_file,
};

/// What a name in `tokenizer.ggml.pre` stands for.
#[derive(Default)]
struct Splitting {
    /// GPT-2's if there are none.
    patterns: Vec<String>,
    cuts_digits: bool,
    /// A word that is a token is never merged from parts.
    takes_whole_words: bool,
    composes_unicode: bool,
    adds_start_token: bool,
}

impl Splitting {
    fn named(name: &str) -> Option<Self> {
        let by = |pattern: String| Self { patterns: vec![pattern], ..Self::default() };
        let like_llama = |pattern| Self { takes_whole_words: true, adds_start_token: true, ..by(pattern) };
        Some(match name {
            "gpt-2" => Self::default(),
            "smollm" => Self { cuts_digits: true, ..Self::default() },
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => like_llama(patterns::gpt4(3)),
            "tekken" | "pixtral" => like_llama(patterns::tekken()),
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => by(patterns::gpt4(3)),
            "glm4" => Self { takes_whole_words: true, ..by(patterns::gpt4(3)) },
            "qwen2" | "deepseek-r1-qwen" => Self { composes_unicode: true, ..by(patterns::gpt4(1)) },
            "qwen35" => Self { composes_unicode: true, ..by(patterns::qwen3_5()) },
            "gpt-4o" => by(patterns::gpt4o()),
            "kimi-k2" => Self { takes_whole_words: true, ..by(patterns::kimi()) },
            "deepseek-v3" => Self { patterns: patterns::deepseek_v3(), ..Self::default() },
            _ => return None,
        })
    }
}

/// With what tokenizer_config.json would say.
pub fn load(mut file: Vocabulary) -> Result<(Tokenizer, TokenizerConfig)> {
    let metadata = file.metadata.clone();
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let model: String = metadata.require(&key("model"))?;
    let count = file.tokens.len();
    if count == 0 || ![0, count].contains(&file.token_types.len()) || ![0, count].contains(&file.scores.len())
    {
        return Err(
            metadata.wrong("its lists of tokens, types and scores differ in length, or are empty".into())
        );
    }
    let mut config = Map::new();
    for (name, stored, default) in
        [("bos", "bos", 1), ("eos", "eos", 2), ("unk", "unknown", 0), ("pad", "padding", count)]
    {
        let name_of_id = key(&format!("{stored}_token_id"));
        let id = metadata
            .get::<i64>(&name_of_id)?
            .map(|id| if id == -1 { u32::MAX as usize } else { id as usize });
        // Some files say "none" with -1.
        if id.is_some_and(|id| id >= count && id != u32::MAX as usize) {
            return Err(metadata.wrong(format!("`{name_of_id}` is beyond its {count} tokens")));
        }
        let token = id.or((model == "llama").then_some(default)).and_then(|id| file.tokens.get(id));
        config.extend(token.map(|token| (format!("{name}_token"), token.as_str().into())));
    }
    if let Some(template) = metadata.get::<String>("tokenizer.chat_template")? {
        let for_tools: Option<String> = metadata.get("tokenizer.chat_template.tool_use")?;
        config.insert("chat_template".into(), json!({"default": template, "tool_use": for_tools}));
    }

    let pieces =
        Vec::from_iter(std::mem::take(&mut file.tokens).into_iter().enumerate().map(|(id, text)| Piece {
            text,
            score: file.scores.get(id).copied().unwrap_or(0.0),
            kind: file.token_types.get(id).map(|&kind| kind as i32),
        }));
    let (tokenizer, adds_start_token) = match model.as_str() {
        "llama" => {
            let tokenizer =
                sentencepiece::from_pieces(&pieces, metadata.flag(&key("add_space_prefix"), true)?);
            let is_phi = metadata.get::<String>("general.architecture")?.as_deref() == Some("phi3");
            (if is_phi { tokenizer.and_then(drop_blanks_after_tags) } else { tokenizer }, true)
        }
        "gemma4" => (by_characters(pieces, file.merges), true),
        "gpt2" => {
            let splitting = splitting(&file)?;
            (byte_level(pieces, file.merges, &splitting), splitting.adds_start_token)
        }
        other => {
            return Err(metadata
                .unsupported(format!("its tokenizer, `{other}`, is none of `gpt2`, `llama` and `gemma4`")));
        }
    };
    let mut tokenizer = tokenizer.map_err(small_file::damaged(metadata.path()))?;
    if metadata.flag(&key("add_bos_token"), adds_start_token)?
        && let Some(Value::String(start)) = config.get("bos_token")
    {
        start_with(&mut tokenizer, start).map_err(small_file::damaged(metadata.path()))?;
    }
    Ok((tokenizer, TokenizerConfig::new(config)))
}

fn splitting(file: &Vocabulary) -> Result<Splitting> {
    let Some(name) = file.metadata.get::<String>("tokenizer.ggml.pre")? else {
        let problem = "it is too old to name its split pattern (`tokenizer.ggml.pre`), without which prompts would \
                       be tokenized wrongly; use a newer conversion";
        return Err(Error::checkpoint(file.metadata.path(), problem));
    };
    Splitting::named(&name).ok_or_else(|| {
        file.metadata.unsupported(format!("its split pattern (`tokenizer.ggml.pre`), `{name}`, is unknown"))
    })
}

/// Phi-3's tokenizer.json says so, and its GGUF files cannot.
fn drop_blanks_after_tags(mut tokenizer: Tokenizer) -> tokenizers::Result<Tokenizer> {
    let is_tag = |token: &AddedToken| !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
    let tags = tokenizer.get_added_tokens_decoder().into_values().filter(is_tag);
    tokenizer.add_tokens(tags.map(|tag| tag.rstrip(true).normalized(false)))?;
    Ok(tokenizer)
}

/// SentencePiece's spelling, but with a list of merges.
fn by_characters(pieces: Vec<Piece>, merges: Vec<String>) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = merging(pieces, merges, BPE::builder().byte_fallback(true))?;
    tokenizer.with_normalizer(Some(Replace::new(" ", sentencepiece::SPACE)?))?;
    tokenizer.with_decoder(Some(sentencepiece::decoder(false)?));
    Ok(tokenizer)
}

fn byte_level(
    pieces: Vec<Piece>,
    merges: Vec<String>,
    splitting: &Splitting,
) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = merging(pieces, merges, BPE::builder().ignore_merges(splitting.takes_whole_words))?;
    let words = ByteLevel::new(false, false, true);
    match &splitting.patterns[..] {
        [] if splitting.cuts_digits => {
            _ = tokenizer
                .with_pre_tokenizer(Some(Sequence::new(vec![Digits::new(true).into(), words.into()])))
        }
        [] => _ = tokenizer.with_pre_tokenizer(Some(words)),
        patterns => tiktoken::split_by(&mut tokenizer, patterns)?,
    }
    tokenizer.with_decoder(Some(words)).with_normalizer(splitting.composes_unicode.then_some(NFC))?;
    Ok(tokenizer)
}

fn merging(pieces: Vec<Piece>, merges: Vec<String>, model: BpeBuilder) -> tokenizers::Result<Tokenizer> {
    let is_added = |piece: &&Piece| [UNKNOWN, CONTROL, USER_DEFINED].contains(&piece.kind());
    let added = |piece: &Piece| AddedToken::from(&piece.text, piece.kind() != USER_DEFINED).normalized(false);
    let added = Vec::from_iter(pieces.iter().filter(is_added).map(added));
    if merges.is_empty()
        && pieces.iter().any(|piece| piece.kind() == NORMAL && piece.text.chars().count() > 1)
    {
        return Err("its vocabulary has no merges".into());
    }
    // Unused ones only pad the embedding, and spell nothing.
    let used = pieces.into_iter().zip(0..).filter(|(piece, _)| piece.kind() != UNUSED);
    let ids: Vocab = used.map(|(piece, id)| (piece.text, id)).collect();
    let pair = |merge: String| merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
    let merges = merges.into_iter().map(pair).collect::<Option<Vec<_>>>().ok_or("a merge is no pair")?;
    // The library panics on a merge that is longer than every token.
    let longest = ids.keys().map(String::len).max().unwrap_or(0);
    if merges.iter().any(|(left, right)| left.len() + right.len() > longest) {
        return Err("a merge makes no token".into());
    }
    let mut tokenizer = Tokenizer::new(model.vocab_and_merges(ids, merges).build()?);
    tokenizer.add_tokens(added)?;
    Ok(tokenizer)
}

fn start_with(tokenizer: &mut Tokenizer, token: &str) -> tokenizers::Result<()> {
    let id = tokenizer.token_to_id(token).ok_or("its start token is an unused one")?;
    // The token's own spelling might be read as part of the template.
    let start =
        tokenizers::processors::template::SpecialToken::new("start".into(), vec![id], vec![token.into()])?;
    let processor =
        TemplateProcessing::builder().try_single("start $A")?.special_tokens(vec![start]).build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}
