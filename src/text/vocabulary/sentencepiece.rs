//! SentencePiece's `tokenizer.model`, a protocol buffer. Only the fields that affect ids are declared.

use prost::Message;
use tokenizers::{
    AddedToken, AddedVocabulary, NormalizerWrapper, Result, Tokenizer,
    decoders::{self, byte_fallback::ByteFallback, fuse::Fuse, strip::Strip},
    models::bpe::{BPE, Vocab},
    normalizers::{self, Precompiled, Prepend, Replace, replace::ReplacePattern},
};

/// Stands for a space inside pieces.
pub const SPACE: char = '▁';

const BPE_ALGORITHM: i32 = 2;
pub const NORMAL: i32 = 1;
pub const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const UNUSED: i32 = 5;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    pub kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    algorithm: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

/// `appended` are special tokens, which take the ids after the last piece.
pub fn parse(file: &[u8], appended: Vec<AddedToken>) -> Result<Tokenizer> {
    let Model { pieces, trainer, normalizer } = Model::decode(file)?;
    if trainer.algorithm != BPE_ALGORITHM {
        return Err("it is no SentencePiece model of the BPE kind".into());
    }
    build(&pieces, trainer.byte_fallback, &normalizer, appended)
}

/// A GGUF file keeps no more of a model than this.
pub fn from_pieces(pieces: &[Piece], add_dummy_prefix: bool) -> Result<Tokenizer> {
    let normalizer = Normalizer {
        character_map: Vec::new(),
        add_dummy_prefix: Some(add_dummy_prefix),
        remove_extra_whitespaces: Some(false),
    };
    build(pieces, true, &normalizer, Vec::new())
}

fn build(
    pieces: &[Piece],
    byte_fallback: bool,
    normalizer: &Normalizer,
    appended: Vec<AddedToken>,
) -> Result<Tokenizer> {
    let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind() == kind);
    let mut ranked: Vec<_> = of_kind(NORMAL).collect();
    ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
    let ids: Vocab = pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
    // Converted from tokenizer.json, it is marked as a control token.
    let unknown = of_kind(UNKNOWN).chain(of_kind(CONTROL)).next();
    let model = BPE::builder()
        .vocab_and_merges(ids, super::merges::merges(ranked.iter().map(|piece| piece.text.as_str())))
        .unk_token(unknown.ok_or("it has no piece for unknown text")?.text.clone())
        .fuse_unk(true)
        .byte_fallback(byte_fallback)
        .build()?;

    // User-defined pieces match in normalized text, but are not normalized themselves.
    let whole = of_kind(USER_DEFINED).map(|piece| AddedToken::from(&piece.text, false));
    let special = of_kind(UNKNOWN).chain(of_kind(CONTROL)).map(|piece| AddedToken::from(&piece.text, true));
    let mut added = AddedVocabulary::new();
    added.add_tokens(whole.chain(special), &model, None::<&NormalizerWrapper>)?;
    // A piece may be spelled like an appended token (`eop`), which must not take that piece's id.
    let appended_ids: Vocab =
        appended.iter().map(|token| token.content.clone()).zip(pieces.len() as u32..).collect();
    let numbering = BPE::builder().vocab_and_merges(appended_ids, Vec::new()).build()?;
    added.add_tokens(appended, &numbering, None::<&NormalizerWrapper>)?;

    let mut tokenizer = Tokenizer::new(model);
    tokenizer
        .with_normalizer(Some(normalizer.steps()?))?
        .with_decoder(Some(decoder(normalizer.add_dummy_prefix())?))
        .with_added_vocabulary(added);
    Ok(tokenizer)
}

impl Normalizer {
    fn steps(&self) -> Result<normalizers::Sequence> {
        let mut steps: Vec<NormalizerWrapper> = Vec::new();
        if !self.character_map.is_empty() {
            steps.push(Precompiled::from(&self.character_map)?.into());
        }
        if self.remove_extra_whitespaces() {
            steps.push(Replace::new(ReplacePattern::Regex(r"\A +|[ ▁]+\z| +(?= )".into()), "")?.into());
        }
        if self.add_dummy_prefix() {
            steps.push(Prepend::new(SPACE.into()).into());
        }
        steps.push(Replace::new(" ", SPACE)?.into());
        Ok(normalizers::Sequence::new(steps))
    }
}

/// Turns pieces back into text, less the space that encoding may have put first.
pub fn decoder(has_dummy_prefix: bool) -> Result<decoders::sequence::Sequence> {
    Ok(decoders::sequence::Sequence::new(vec![
        Replace::new(SPACE.to_string(), " ")?.into(),
        ByteFallback::new().into(),
        Fuse::new().into(),
        Strip::new(' ', has_dummy_prefix.into(), 0).into(),
    ]))
}
