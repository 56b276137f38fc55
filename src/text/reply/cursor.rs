//! Reads text that may not have arrived in full. What it decides, no later text can change.

use serde_json::Value;

/// What follows the text at hand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    More,
    /// Nothing, because a limit was reached.
    Cut,
    /// Nothing, because the model was done.
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    /// It is too early to say.
    Pending,
    Mismatch,
}

pub type Parsed<T> = Result<T, Miss>;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    pub ending: Ending,
}

impl<'a> Cursor<'a> {
    fn ran_out(&self) -> Miss {
        if self.ending == Ending::More { Miss::Pending } else { Miss::Mismatch }
    }

    /// Whether only blanks are left, for good.
    pub fn is_at_end(&self) -> Parsed<bool> {
        match self.rest.trim_start().is_empty() {
            true if self.ending == Ending::More => Err(Miss::Pending),
            is_empty => Ok(is_empty),
        }
    }

    /// Whether the model stopped here of its own accord.
    pub fn is_done(&self) -> Parsed<bool> {
        Ok(self.is_at_end()? && self.ending == Ending::Whole)
    }

    /// Steps over blanks and `literal`, if that comes next.
    pub fn accept(&mut self, literal: &str) -> Parsed<bool> {
        let next = self.rest.trim_start();
        match next.strip_prefix(literal) {
            Some(rest) => self.rest = rest,
            None if literal.starts_with(next) && self.ending == Ending::More => return Err(Miss::Pending),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn sees(mut self, literal: &str) -> Parsed<bool> {
        self.accept(literal)
    }

    pub fn expect(&mut self, literal: &str) -> Parsed<()> {
        self.accept(literal)?.then_some(()).ok_or(Miss::Mismatch)
    }

    /// The text before `literal`, which is stepped over too.
    pub fn until(&mut self, literal: &str) -> Parsed<&'a str> {
        let (text, rest) = self.rest.split_once(literal).ok_or(self.ran_out())?;
        self.rest = rest;
        Ok(text)
    }

    /// The text before the first of `ends`.
    pub fn before(&mut self, ends: &[char]) -> Parsed<&'a str> {
        let text;
        (text, self.rest) = self.rest.split_at(self.rest.find(ends).ok_or(self.ran_out())?);
        Ok(text)
    }

    /// Unquoted text may hold its own closing tag, so only one that `is_followed` rightly counts. If
    /// that was forgotten, the text ends at a tag that clearly `is_beyond` it.
    pub fn unquoted(
        &mut self,
        closing: &str,
        is_followed: impl Fn(Self) -> Parsed<bool>,
        is_beyond: impl Fn(Self) -> Parsed<bool>,
    ) -> Parsed<&'a str> {
        let text = self.rest;
        for (end, _) in text.match_indices('<') {
            let mut next = Self { rest: &text[end..], ..*self };
            let has_ended = if next.accept(closing)? { is_followed(next)? } else { is_beyond(next)? };
            if has_ended {
                *self = next;
                return Ok(&text[..end]);
            }
        }
        Err(self.ran_out())
    }

    /// A tool's name, or an id.
    pub fn name(&mut self) -> Parsed<&'a str> {
        let next = self.rest.trim_start();
        let end = next.find(|c: char| c.is_whitespace() || "<>[]{}\"".contains(c));
        let end = end.or((self.ending != Ending::More).then_some(next.len())).ok_or(Miss::Pending)?;
        self.rest = &next[end..];
        if end == 0 { Err(Miss::Mismatch) } else { Ok(&next[..end]) }
    }

    /// Whether a name comes next that `is_right`.
    pub fn is_name(mut self, is_right: impl Fn(&str) -> bool) -> Parsed<bool> {
        match self.name() {
            Err(Miss::Mismatch) => Ok(false),
            name => name.map(is_right),
        }
    }

    /// An object or a list.
    pub fn json(&mut self) -> Parsed<Value> {
        if !self.sees("{")? && !self.sees("[")? {
            return Err(Miss::Mismatch);
        }
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        match values.next() {
            Some(Ok(value)) => {
                self.rest = &self.rest[values.byte_offset()..];
                Ok(value)
            }
            Some(Err(error)) if !error.is_eof() => Err(Miss::Mismatch),
            _ => Err(self.ran_out()),
        }
    }
}
