//! Keeps the text inside chat messages, tool definitions and the like from becoming control tokens.
//!
//! A template trims, cuts and joins its messages, so only its output shows which control tokens were
//! typed. The chat is therefore rendered again with markers around the typed characters that could
//! belong to one. That rendering only locates them: it counts if, without its markers, it equals the
//! true one. The marker is a character that occurs nowhere in the chat, so it cannot be forged.

use std::collections::{BTreeSet, HashSet};

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::message::Variables;
use crate::error::{Error, Result};

/// Rare ideographs, which no change of case, normalization or quoting alters.
const MARKERS: std::ops::RangeInclusive<char> = '\u{20000}'..='\u{2a6d6}';

/// What to mark. Markers hide text from a template that searches for it (`</think>`, say), so these
/// are tried from the most thorough to the least.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// Every character that begins or ends a control token, however the template may join them.
    Characters,
    /// Whole control tokens, and the start of one at the end of a message.
    Tokens,
    /// The same for special tokens alone.
    SpecialTokens,
}

#[derive(Clone, Copy)]
struct Marking {
    reach: Reach,
    marker: char,
    is_assistant: bool,
}

struct Control {
    text: String,
    special: bool,
}

/// A vocabulary's control tokens: the special ones, and other added tokens that the template uses.
pub struct Guard {
    controls: Vec<Control>,
    finder: AhoCorasick,
}

impl Guard {
    pub fn new(vocabulary: &tokenizers::Tokenizer, template_source: &str) -> Result<Self> {
        let controls: Vec<Control> = vocabulary
            .get_added_tokens_decoder()
            .into_values()
            .filter(|token| token.special || template_source.contains(&token.content))
            // Blanks and single characters are text, whatever the vocabulary calls them.
            .filter(|token| token.content.trim().chars().count() > 1)
            .map(|token| Control { text: token.content.trim().to_owned(), special: token.special })
            .collect();
        let finder = AhoCorasick::new(controls.iter().map(|control| &control.text))
            .map_err(|cause| Error::Unsupported(format!("the tokenizer's added tokens: {cause}")))?;
        Ok(Self { controls, finder })
    }

    /// The ids of `text`, which `render` made of `conversation`.
    pub fn encode(
        &self,
        vocabulary: &tokenizers::Tokenizer,
        text: &str,
        conversation: &Variables,
        render: impl Fn(Variables) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let given = serde_json::to_string(conversation).expect("JSON serializes");
        let used: HashSet<char> = text.chars().chain(given.chars()).filter(|c| MARKERS.contains(c)).collect();
        let ambiguous = || {
            Error::InvalidInput(
                "a message spells a control token that the chat template then acts on, so it cannot be \
                 kept as text; remove it, or write the whole prompt with --raw"
                    .into(),
            )
        };
        let marker = MARKERS.into_iter().find(|c| !used.contains(c)).ok_or_else(ambiguous)?;
        let typed = [Reach::Characters, Reach::Tokens, Reach::SpecialTokens]
            .into_iter()
            .find_map(|reach| {
                let marked = self.mark_fields(conversation, Marking { reach, marker, is_assistant: false });
                marked_offsets(&render(marked).ok()?, marker, text)
            })
            .ok_or_else(ambiguous)?;
        let breaks = self.breaks(text, &typed);
        let broken =
            text.char_indices().flat_map(|(at, c)| [breaks.contains(&at).then_some(marker), Some(c)]);
        encode_without(vocabulary, &broken.flatten().collect::<String>(), marker)
            .map_err(super::vocabulary::unencodable)
    }

    fn mark_fields(&self, fields: &Variables, marking: Marking) -> Variables {
        let marked = fields.iter().map(|(name, value)| {
            let value = match (name.as_str(), value) {
                ("messages", Value::Array(messages)) => Value::from_iter(messages.iter().map(|message| {
                    self.mark_value(
                        message,
                        Marking { is_assistant: message["role"] == "assistant", ..marking },
                    )
                })),
                ("content" | "text", Value::String(text)) => self.mark(text, marking).into(),
                _ => self.mark_value(value, marking),
            };
            (self.mark_unless_word(name, marking), value)
        });
        marked.collect()
    }

    fn mark_value(&self, value: &Value, marking: Marking) -> Value {
        match value {
            Value::String(text) => self.mark_unless_word(text, marking).into(),
            Value::Array(items) => items.iter().map(|item| self.mark_value(item, marking)).collect(),
            Value::Object(fields) => self.mark_fields(fields, marking).into(),
            other => other.clone(),
        }
    }

    /// Templates look names, roles and types up, which a marker would defeat.
    fn mark_unless_word(&self, text: &str, marking: Marking) -> String {
        if is_word(text) { text.to_owned() } else { self.mark(text, marking) }
    }

    fn mark(&self, text: &str, Marking { reach, marker, is_assistant }: Marking) -> String {
        // The model's own `<think>` or `<tool_call>` was decoded to text, and returns as the token it was.
        let special_only = reach == Reach::SpecialTokens || is_assistant;
        let guarded = |control: &Control| control.special || !special_only;
        let tokens = self.controls.iter().filter(|control| guarded(control)).map(|control| &control.text);
        let content = text.trim_end_matches(super::template::is_blank);
        let (whole, exempt): (Vec<_>, Vec<_>) = self
            .finder
            .find_overlapping_iter(content)
            .partition(|found| guarded(&self.controls[found.pattern()]));
        let mut is_marked = vec![false; text.len()];
        let mut mark = |at: usize| is_marked[at] = true;
        whole.iter().for_each(|found| mark(found.start()));
        if reach == Reach::Characters {
            let ends: HashSet<char> = tokens
                .flat_map(|token| [token.chars().next(), token.chars().next_back()])
                .flatten()
                .collect();
            let exempt: HashSet<usize> = exempt.iter().flat_map(|found| found.range()).collect();
            let found = content.match_indices(|c| ends.contains(&c)).map(|(at, _)| at);
            found.filter(|at| !exempt.contains(at)).for_each(mark);
        } else {
            let begun = tokens.flat_map(|token| token.char_indices().skip(1).map(|(end, _)| &token[..end]));
            begun.filter_map(|start| content.strip_suffix(start)).map(str::len).for_each(mark);
        }
        // On both sides, so that a marker which a cut leaves behind cannot claim the template's own text.
        let marked = text.char_indices().flat_map(|(at, c)| {
            let marker = is_marked[at].then_some(marker);
            [marker, Some(c), marker]
        });
        marked.flatten().collect()
    }

    /// An offset inside each control token that has a typed character. It lies beside that character,
    /// and so inside no token of the template's own.
    fn breaks(&self, text: &str, typed: &BTreeSet<usize>) -> BTreeSet<usize> {
        self.finder
            .find_overlapping_iter(text)
            .filter_map(|found| {
                let &at = typed.range(found.range()).next()?;
                Some(at.max(text.ceil_char_boundary(found.start() + 1)))
            })
            .collect()
    }
}

pub fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_alphanumeric() || "_- ".contains(c))
}

/// Where the marked characters are in `text`, or `None` if `marked` is not `text` with markers.
fn marked_offsets(marked: &str, marker: char, text: &str) -> Option<BTreeSet<usize>> {
    let mut offsets = BTreeSet::new();
    let mut rest = text;
    for (index, part) in marked.split(marker).enumerate() {
        if index % 2 == 1 {
            part.parse::<char>().ok()?;
            offsets.insert(text.len() - rest.len());
        }
        rest = rest.strip_prefix(part)?;
    }
    (rest.is_empty() && marked.matches(marker).count().is_multiple_of(2)).then_some(offsets)
}

/// The tokenizer's own steps, with `marker` removed once the added tokens are found. Encoding the parts
/// one by one would instead give each a leading space, and prevent merges between them.
fn encode_without(
    vocabulary: &tokenizers::Tokenizer,
    text: &str,
    marker: char,
) -> tokenizers::Result<Vec<u32>> {
    let mut pieces =
        vocabulary.get_added_vocabulary().extract_and_normalize(vocabulary.get_normalizer(), text);
    pieces.normalize(|piece| {
        piece.filter(|c| c != marker);
        Ok(())
    })?;
    if let Some(splitter) = vocabulary.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| vocabulary.get_model().tokenize(piece.get()))?;
    Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}
