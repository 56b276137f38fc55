//! A model's vocabulary and chat template, together.

use std::{path::Path, sync::Arc};

use super::{
    chat::{Chat, Written},
    decoder::TextDecoder,
    message::{Message, Variables},
    reply::{ReplyFormat, ReplyStart},
    template,
    vocabulary::{self, TokenizerConfig, unencodable},
};
use crate::{
    checkpoint::gguf,
    error::{Error, Result},
};

const PIECE_BYTES: usize = 1 << 16;
/// Cutting a text adds fewer tokens than this.
const TOKENS_FROM_A_CUT: usize = 64;

/// A conversation, ready for the model to answer.
#[derive(Clone, Debug)]
pub struct ChatPrompt {
    pub ids: Vec<u32>,
    pub start: ReplyStart,
    pub may_think: bool,
}

/// A broken template's fault is kept for whoever uses it, since raw prompts still work.
type MaybeChat = Option<Result<Chat, String>>;

/// Encodes prompts and decodes answers as transformers does.
pub struct Tokenizer {
    vocabulary: Arc<tokenizers::Tokenizer>,
    /// `bos_token` and its like.
    named_tokens: Variables,
    chat: MaybeChat,
    /// In its place, for conversations with tools.
    tool_chat: MaybeChat,
}

impl Tokenizer {
    /// Reads the tokenizer files in a model's folder.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_for(folder, folder)
    }

    /// Those that an adapter brings for a model in another folder.
    pub fn open_for(folder: &Path, model_folder: &Path) -> Result<Self> {
        let mut config = TokenizerConfig::read(folder)?;
        let vocabulary = vocabulary::load(folder, model_folder, &mut config)?;
        let configured = config.get("chat_template");
        let sources =
            [template::default_source(folder, configured), template::tool_use_source(folder, configured)];
        Ok(Self::new(vocabulary, &config, sources))
    }

    pub fn from_gguf(file: gguf::Vocabulary) -> Result<Self> {
        let (vocabulary, config) = vocabulary::gguf::load(file)?;
        Ok(Self::new(vocabulary, &config, template::configured_sources(config.get("chat_template"))))
    }

    /// `templates` are the default one and that for tools.
    fn new(
        vocabulary: tokenizers::Tokenizer,
        config: &TokenizerConfig,
        templates: [Result<Option<String>>; 2],
    ) -> Self {
        let named_tokens =
            config.named_tokens().map(|(name, token)| (name.to_owned(), token.into())).collect();
        let compile = |source: Result<Option<String>>| {
            let chat = source.transpose()?.and_then(|source| Chat::new(&source, &vocabulary, &named_tokens));
            Some(chat.map_err(|error| match error {
                Error::Template(problem) => problem,
                other => other.to_string(),
            }))
        };
        let [chat, tool_chat] = templates.map(compile);
        Self { vocabulary: Arc::new(vocabulary), named_tokens, chat, tool_chat }
    }

    /// Whether the model has a chat template, even a broken one.
    pub fn has_chat_template(&self) -> bool {
        self.chat.is_some()
    }

    /// Whether the chat template uses a variable, such as `enable_thinking`.
    pub fn template_reads(&self, variable: &str) -> bool {
        [false, true]
            .into_iter()
            .any(|has_tools| self.chat(has_tools).is_ok_and(|chat| chat.template.reads(variable)))
    }

    /// Whether the chat template has this word as a string of its own.
    pub fn template_quotes(&self, word: &str) -> bool {
        let is_quoted = |chat: &Chat| {
            ['"', '\''].iter().any(|quote| chat.template.mentions(&format!("{quote}{word}{quote}")))
        };
        self.chat(false).is_ok_and(is_quoted)
    }

    pub(super) fn pipeline(&self) -> &Arc<tokenizers::Tokenizer> {
        &self.vocabulary
    }

    pub fn thinks(&self) -> bool {
        self.chat(false).is_ok_and(Chat::thinks)
    }

    /// Whether tools can be shown to the model. A broken template says why not when it is used.
    pub fn takes_tools(&self) -> bool {
        self.chat(true).map_or(self.has_chat_template(), Chat::takes_tools)
    }

    pub fn reply_format(&self, has_tools: bool) -> ReplyFormat {
        self.chat(has_tools).map_or(ReplyFormat::of(""), |chat| chat.format)
    }

    /// The id of the special token that is spelled so.
    pub fn special_token(&self, text: &str) -> Option<u32> {
        self.vocabulary
            .token_to_id(text)
            .filter(|_| self.vocabulary.get_added_vocabulary().is_special_token(text))
    }

    /// The tokens with which a chat answer ends, whatever the configs say: the one that the template
    /// writes after an answer, and those that hand over to a tool.
    pub fn turn_end_tokens(&self) -> Vec<u32> {
        let Ok(chat) = self.chat(false) else { return Vec::new() };
        let after = chat.text_after_answer().and_then(|text| self.encode_piece(text.trim_start()).ok());
        let first = after.and_then(|ids| self.vocabulary.id_to_token(*ids.first()?));
        let first = first.filter(|token| !chat.format.layout_tokens.contains(&token.as_str()));
        let texts = first.as_deref().into_iter().chain(chat.format.end_tokens.iter().copied());
        texts.filter_map(|text| self.special_token(text)).collect()
    }

    /// The id of the tokenizer's `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.vocabulary.token_to_id(self.named_tokens.get("eos_token")?.as_str()?)
    }

    /// A token that the two number differently, if there is one. Either may have more at its end.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        let shared = self.vocabulary.get_vocab_size(true).min(other.vocabulary.get_vocab_size(true));
        (0..shared as u32).find_map(|id| {
            let own = self.vocabulary.id_to_token(id)?;
            let theirs = other.vocabulary.id_to_token(id)?;
            (own != theirs).then(|| format!("token {id} is {theirs:?} there and {own:?} here"))
        })
    }

    /// Encodes text with its control tokens parsed, behind whatever the tokenizer puts first.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary.encode_fast(text, true).map_err(unencodable)?.get_ids().to_vec())
    }

    /// Likewise, but a text that spells the start token itself gets no second one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.vocabulary.encode_fast(text, true).map_err(unencodable)?;
        let added = encoding.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
        let (start, rest) = encoding.get_ids().split_at(added);
        let repeated = start.iter().zip(rest).take_while(|(added, typed)| added == typed).count();
        Ok([start, &rest[repeated..]].concat())
    }

    /// How many tokens a text surely has, if that is more than `most`. It looks at no more than it must.
    pub fn count_beyond(&self, mut text: &str, most: usize) -> Option<usize> {
        let mut counted = 0;
        while text.len() > PIECE_BYTES && counted <= most {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            counted += self.encode_piece(piece).map_or(0, |ids| ids.len().saturating_sub(TOKENS_FROM_A_CUT));
        }
        (counted > most).then_some(counted)
    }

    /// Encodes text that goes between two control tokens.
    pub fn encode_piece(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary.encode_fast(text, false).map_err(unencodable)?.get_ids().to_vec())
    }

    /// The conversation as the chat template writes it, up to the start of the answer.
    pub fn write_chat(&self, messages: &[Message], variables: &Variables) -> Result<Written> {
        self.chat(has_tools(variables))?.write(messages, variables)
    }

    /// Only the template can write control tokens. `check` may refuse the text before it is encoded.
    pub fn encode_chat_if(
        &self,
        messages: &[Message],
        variables: &Variables,
        check: impl FnOnce(&str) -> Result<()>,
    ) -> Result<ChatPrompt> {
        let written = self.write_chat(messages, variables)?;
        check(&written.text)?;
        let ids = self.chat(has_tools(variables))?.encode(&self.vocabulary, &written)?;
        Ok(ChatPrompt { ids, start: written.start, may_think: written.may_think })
    }

    pub fn encode_chat(&self, messages: &[Message], variables: &Variables) -> Result<ChatPrompt> {
        self.encode_chat_if(messages, variables, |_| Ok(()))
    }

    /// A decoder for the tokens that follow `context`: the prompt of a continuation, so that its first
    /// space survives, or nothing for a new answer. Of the special tokens it spells only the `tags`.
    pub fn decoder(&self, context: &[u32], tags: &[&str]) -> TextDecoder {
        let tags = tags.iter().filter_map(|tag| self.special_token(tag)).collect();
        TextDecoder::new(self.vocabulary.clone(), context, tags)
    }

    /// With the special tokens. It fails on an id that the vocabulary lacks.
    pub fn decode(&self, ids: &[u32]) -> Result<String, String> {
        match ids.iter().find(|&&id| self.vocabulary.id_to_token(id).is_none()) {
            Some(id) => Err(format!("the vocabulary has no token {id}")),
            None => self.vocabulary.decode(ids, false).map_err(|cause| cause.to_string()),
        }
    }

    /// What a token stands for, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let decode = |ids: &[u32]| self.vocabulary.decode(ids, false).unwrap_or_default();
        // Decoders drop the first token's leading space.
        let once = decode(&[id]);
        let twice = decode(&[id, id]);
        match (twice.strip_prefix(&once), self.vocabulary.id_to_token(id)) {
            (Some(text), _) if !twice.contains(char::REPLACEMENT_CHARACTER) => text.into(),
            (_, spelling) => vocabulary::spelled_bytes(&spelling.unwrap_or_default()),
        }
    }

    fn chat(&self, has_tools: bool) -> Result<&Chat> {
        match self.tool_chat.as_ref().filter(|_| has_tools).or(self.chat.as_ref()) {
            Some(Ok(chat)) => Ok(chat),
            Some(Err(problem)) => Err(Error::Template(format!("{problem}; --raw runs without the template"))),
            None => Err(Error::Template("this model has none; give it plain text with --raw".into())),
        }
    }
}

fn has_tools(variables: &Variables) -> bool {
    variables.get("tools").is_some_and(|tools| !tools.is_null())
}
