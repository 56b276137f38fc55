//! tiktoken's format: one line a token, with its bytes in base64 and its rank.

use base64::{Engine, engine::general_purpose::STANDARD};
use tokenizers::{
    Result, SplitDelimiterBehavior, Tokenizer,
    models::bpe::{BPE, Vocab},
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

/// A byte-level BPE tokenizer that first splits text by `pattern`.
pub fn parse(file: &[u8], pattern: &str) -> Result<Tokenizer> {
    let alphabet = byte_alphabet();
    let mut tokens = Vec::new();
    for line in str::from_utf8(file)?.lines().filter(|line| !line.is_empty()) {
        let (token, rank) = line.split_once(' ').ok_or("a line has no rank")?;
        if rank.parse() != Ok(tokens.len()) {
            return Err(format!("rank {} is missing", tokens.len()).into());
        }
        tokens.push(
            STANDARD.decode(token)?.iter().map(|&byte| alphabet[usize::from(byte)]).collect::<String>(),
        );
    }
    let ids: Vocab = tokens.iter().cloned().zip(0..).collect();
    if ids.len() < tokens.len() || !alphabet.iter().all(|byte| ids.contains_key(&byte.to_string())) {
        return Err("a token is repeated, or a byte has none".into());
    }
    let merges = super::merges::merges(tokens.iter().map(String::as_str));
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(ids, merges).ignore_merges(true).build()?);
    split_by(&mut tokenizer, &[pattern.into()])?;
    Ok(tokenizer)
}

pub fn split_by(tokenizer: &mut Tokenizer, patterns: &[String]) -> Result<()> {
    let mut steps = Vec::new();
    for pattern in patterns.iter().cloned().map(SplitPattern::Regex) {
        steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
    }
    let bytes = ByteLevel::new(false, false, false);
    steps.push(bytes.into());
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps))).with_decoder(Some(bytes));
    Ok(())
}

/// The character that stands for each byte: itself if visible, else the next from U+0100 on.
pub fn byte_alphabet() -> Vec<char> {
    let mut stand_ins = '\u{100}'..;
    let visible = |byte| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..);
    (0..=u8::MAX)
        .filter_map(|byte| if visible(byte) { Some(byte.into()) } else { stand_ins.next() })
        .collect()
}
