//! Turns a request into the tokens of its prompt.

use super::{
    model::Model,
    request::{Prompt, Request},
};
use crate::{
    error::{Error, Result},
    kv::common_length,
    text::{Grammar, Grammars, Message, ReplyStart},
    vision::{Pictures, TextModel, no_tower},
};

/// No tokenizer packs more into a token, on average, so longer text is refused unread.
const MAX_BYTES_PER_TOKEN: usize = 128;
/// A client counts tokens to learn how much it must cut, but counting takes time too.
const MOST_COUNTED_CONTEXTS: usize = 4;

#[derive(Clone)]
pub struct Encoded {
    pub ids: Vec<u32>,
    pub start: ReplyStart,
    pub pictures: Pictures,
    pub grammar: Option<Grammar>,
}

impl Model {
    /// The longest text that could fit the context.
    pub fn max_prompt_bytes(&self) -> usize {
        self.context as usize * MAX_BYTES_PER_TOKEN
    }

    /// Refuses pictures if the options or the config rule them out.
    pub fn check_sees(&self) -> Result<()> {
        if self.text_only {
            return Err(Error::InvalidInput(
                "--text-only leaves the vision tower out; drop it to give an image or a video".into(),
            ));
        }
        crate::model::tower_config(&self.config)?.map(drop).ok_or_else(no_tower)
    }

    /// Leaves one placeholder for each picture.
    pub fn encode_text(&self, request: &Request) -> Result<Encoded> {
        if !request.media().is_empty() {
            self.check_sees()?;
        }
        self.check_tools(request)?;
        let most_tokens =
            self.context as usize * if request.is_only_counted { MOST_COUNTED_CONTEXTS } else { 1 };
        let check_far_longer = |text: &str| match self.tokenizer.count_beyond(text, most_tokens) {
            Some(counted) => self.check_length(counted, false),
            None => Ok(()),
        };
        let (mut ids, start, may_think) = match &request.prompt {
            Prompt::Tokens(ids) => (ids.clone(), ReplyStart::default(), false),
            Prompt::Raw(text) => {
                check_far_longer(text)?;
                (self.tokenizer.encode_prompt(text)?, ReplyStart::default(), false)
            }
            Prompt::Chat(messages) => {
                let prompt =
                    self.tokenizer.encode_chat_if(messages, &request.template_variables, check_far_longer)?;
                (prompt.ids, prompt.start, prompt.may_think)
            }
        };
        if request.embeds && self.embedder()?.appends_end_token && matches!(request.prompt, Prompt::Raw(_)) {
            ids.extend(self.tokenizer.end_token());
        }
        if !request.is_only_counted {
            self.check_length(ids.len(), false)?;
        }
        let grammar =
            request.constraint.binds(request.tools()).then(|| self.grammar(request, start, may_think));
        Ok(Encoded { ids, start, pictures: Pictures::default(), grammar: grammar.transpose()? })
    }

    /// Tools that were given as a mere variable of the template are its own business.
    fn check_tools(&self, request: &Request) -> Result<()> {
        let problem = match request.tools() {
            tools if tools.is_empty() || !request.parts_reply => return Ok(()),
            _ if !matches!(request.prompt, Prompt::Chat(_)) => "a raw prompt has no place for tools",
            _ if !self.tokenizer.takes_tools() => "this model's chat template has no place for tools",
            tools if tools.iter().all(|tool| tool["function"]["name"].is_string()) => return Ok(()),
            _ => "each tool needs a `function` with a `name`",
        };
        Err(Error::InvalidInput(problem.into()))
    }

    fn grammar(&self, request: &Request, start: ReplyStart, may_think: bool) -> Result<Grammar> {
        let mut format = self.tokenizer.reply_format(!request.tools().is_empty());
        format.has_headers &= matches!(request.prompt, Prompt::Chat(_));
        let lark = request.constraint.lark(&format, start, may_think, request.tools())?;
        let grammars = self.grammars.get_or_init(|| {
            let ends = [&self.end_tokens[..], &self.turn_end_tokens].concat();
            Grammars::new(&self.tokenizer, &self.grammar_tags(), &ends).map_err(|error| error.to_string())
        });
        grammars.as_ref().map_err(|problem| Error::Unsupported(problem.clone()))?.compile(lark)
    }

    /// The special tokens that an answer with a grammar shows.
    pub(super) fn grammar_tags(&self) -> Vec<&'static str> {
        [false, true].map(|has_tools| self.tokenizer.reply_format(has_tools).tags(true)).concat()
    }

    /// How much of a chat prompt any other conversation with its system messages and tools will start with.
    pub fn shared_by_others(&self, request: &Request, prompt: &[u32]) -> Option<usize> {
        let Prompt::Chat(messages) = &request.prompt else { return None };
        let system = messages.iter().take_while(|message| message.role == "system").cloned();
        let other = Vec::from_iter(system.chain([Message::user("?")]));
        Some(common_length(
            &self.tokenizer.encode_chat(&other, &request.template_variables).ok()?.ids,
            prompt,
        ))
    }

    /// Completes what [`Self::encode_text`] gave. `heed` may end the work between pictures.
    /// They need the model to be an engine's.
    pub fn add_pictures(
        &self,
        request: &Request,
        text: Encoded,
        heed: &dyn Fn() -> Result<()>,
    ) -> Result<Encoded> {
        let media = request.media();
        if media.is_empty() {
            return Ok(text);
        }
        let text_model = TextModel {
            config: &self.config,
            tokenizer: &self.tokenizer,
            check_length: &|tokens| self.check_length(tokens, true),
        };
        let (ids, pictures) =
            self.vision.as_ref().ok_or_else(no_tower)?.expand(&text_model, &text.ids, &media, heed)?;
        self.check_length(ids.len(), true)?;
        Ok(Encoded { ids, pictures, ..text })
    }

    /// How much of a chat prompt of this length the conversation's next turn will start with.
    /// Templates often rewrite the last answer, and the start of it that the prompt holds.
    pub fn kept_by_next_turn(&self, request: &Request, prompt_tokens: usize) -> Option<usize> {
        let Prompt::Chat(messages) = &request.prompt else { return None };
        let longer = [&messages[..], &[Message::assistant("Yes."), Message::user("And?")]].concat();
        let encode = |messages| self.tokenizer.encode_chat(messages, &request.template_variables).ok();
        let now = encode(messages)?.ids;
        let next = encode(&longer)?.ids;
        prompt_tokens.checked_sub(now.len() - common_length(&now, &next))
    }

    pub fn check_length(&self, prompt_tokens: usize, has_pictures: bool) -> Result<()> {
        let context_tokens = self.context as usize;
        let remedy =
            if has_pictures { "give fewer pictures, or lower --max-pixels" } else { self.context_remedy };
        match prompt_tokens {
            0 => Err(Error::InvalidInput("the prompt is empty; give some text".into())),
            _ if prompt_tokens < context_tokens => Ok(()),
            _ => Err(Error::PromptTooLong { prompt_tokens, context_tokens, remedy }),
        }
    }
}
