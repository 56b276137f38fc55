//! Parts a chat answer into pieces as it arrives, the same way wherever it is cut.

use serde_json::Value;

use super::{
    calls::{Place, Tools},
    cursor::{Cursor, Ending, Miss, Parsed},
    format::{ReplyFormat, Syntax},
    harmony::{self, Header},
    piece::Piece,
    tool_call::ToolCall,
};

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplyStart {
    /// Inside the thinking.
    pub is_thinking: bool,
    /// In the middle of an answer that was begun for the model.
    pub is_continued: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Nothing but blanks so far, so thinking may yet open.
    Start,
    Thinking,
    Content,
}

/// What was found at some place, besides text.
enum Mark {
    Opens(Section),
    Calls(Vec<ToolCall>),
}

pub struct ReplyReader {
    format: ReplyFormat,
    tools: Tools,
    /// With no tools there are none, and whatever looks like a call is text.
    openings: Vec<(String, Place, Syntax)>,
    section: Section,
    held: String,
    /// Where the first character that is held stands.
    place: Place,
    /// Blanks beside a tag are layout.
    follows_tag: bool,
    has_content: bool,
    /// The last calls in the thinking. They count only if the answer makes none.
    drafts: Vec<ToolCall>,
    /// The thinking went on after them, so it may have rejected them.
    has_second_thoughts: bool,
}

impl ReplyReader {
    pub fn new(format: ReplyFormat, start: ReplyStart, tools: Vec<Value>) -> Self {
        let tools = Tools(tools);
        let syntaxes = format.calls.iter().filter(|_| !tools.0.is_empty());
        let openings = syntaxes.flat_map(|&syntax| {
            syntax.openings(&tools).into_iter().map(move |(text, place)| (text, place, syntax))
        });
        let section = match start {
            ReplyStart { is_thinking: true, .. } => Section::Thinking,
            ReplyStart { is_continued: true, .. } => Section::Content,
            _ => Section::Start,
        };
        Self {
            openings: openings.collect(),
            format,
            tools,
            section,
            held: String::new(),
            place: if section == Section::Start { Place::AnswerStart } else { Place::Anywhere },
            follows_tag: start.is_thinking && !start.is_continued,
            has_content: false,
            drafts: Vec::new(),
            has_second_thoughts: false,
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.held += text;
        self.read(Ending::More)
    }

    /// What was held back. A call that is unfinished or malformed is text, so nothing is lost.
    pub fn finish(&mut self, ending: Ending) -> Vec<Piece> {
        let mut pieces = self.read(ending);
        let drafts = std::mem::take(&mut self.drafts);
        let are_rejected = self.has_second_thoughts && self.has_content;
        if !drafts.is_empty() && !are_rejected && ending == Ending::Whole {
            pieces.push(Piece::Calls(drafts, String::new()));
        }
        pieces
    }

    /// Gives up the blanks that it holds back, so that something can be put after them. It gives
    /// nothing at all in the middle of the thinking or of a call.
    pub fn pause_content(&mut self) -> Option<Vec<Piece>> {
        (self.section != Section::Thinking && self.held.trim().is_empty()).then(|| self.read(Ending::Cut))
    }

    fn read(&mut self, ending: Ending) -> Vec<Piece> {
        let mut pieces = Vec::new();
        loop {
            if self.follows_tag {
                let blanks = self.held.len() - self.held.trim_start().len();
                self.follows_tag = blanks == self.held.len();
                // Blanks after a call part the content before it from any that follows.
                if !self.has_content || self.follows_tag && ending != Ending::More {
                    self.release(blanks, Piece::Layout, &mut pieces);
                }
            }
            let (start, found) = self.next_mark(ending);
            let text = if self.section == Section::Thinking { Piece::Thinking } else { Piece::Content };
            let could_be_layout = match found {
                Err(Miss::Mismatch) => {
                    let has_marks = self.format.has_headers || !self.openings.is_empty();
                    ending == Ending::More && (self.section != Section::Content || has_marks)
                }
                _ => true,
            };
            let text_end = if could_be_layout { self.held[..start].trim_end().len() } else { start };
            self.pass_text(text_end, text, &mut pieces);
            let Ok((mark, bytes)) = found else { return pieces };
            match mark {
                Mark::Calls(calls) if self.section == Section::Thinking && !self.format.has_headers => {
                    self.pass_draft(calls, start - text_end + bytes, &mut pieces);
                }
                mark => {
                    self.release(start - text_end, Piece::Layout, &mut pieces);
                    self.pass_mark(mark, bytes, &mut pieces);
                }
            }
        }
    }

    fn release(&mut self, bytes: usize, piece: impl FnOnce(String) -> Piece, pieces: &mut Vec<Piece>) {
        if bytes > 0 {
            pieces.push(piece(self.held.drain(..bytes).collect()));
        }
    }

    fn pass_text(&mut self, bytes: usize, piece: fn(String) -> Piece, pieces: &mut Vec<Piece>) {
        let text = &self.held[..bytes];
        self.place = text.chars().fold(self.place, place_after);
        match self.section {
            _ if text.trim().is_empty() => {}
            Section::Thinking => self.has_second_thoughts = true,
            _ => (self.section, self.has_content) = (Section::Content, true),
        }
        self.release(bytes, piece, pieces);
    }

    fn pass_draft(&mut self, calls: Vec<ToolCall>, bytes: usize, pieces: &mut Vec<Piece>) {
        if std::mem::take(&mut self.has_second_thoughts) {
            self.drafts.clear();
        }
        self.drafts.extend(calls);
        self.release(bytes, Piece::Thinking, pieces);
    }

    fn pass_mark(&mut self, mark: Mark, bytes: usize, pieces: &mut Vec<Piece>) {
        match mark {
            Mark::Opens(section) => {
                self.section = section;
                self.release(bytes, Piece::Layout, pieces);
            }
            Mark::Calls(calls) => {
                self.section = Section::Content;
                self.drafts.clear();
                self.release(bytes, |text| Piece::Calls(calls, text), pieces);
            }
        }
        self.follows_tag = true;
        self.place = Place::AnswerStart;
    }

    /// The first place at which a mark starts or yet may, and the mark with its length.
    fn next_mark(&self, ending: Ending) -> (usize, Parsed<(Mark, usize)>) {
        let mut place = self.place;
        for (start, character) in self.held.char_indices() {
            if !character.is_whitespace() {
                let mut text = Cursor { rest: &self.held[start..], ending };
                match self.mark_at(&mut text, place) {
                    Err(Miss::Mismatch) => {}
                    found => {
                        return (start, found.map(|mark| (mark, self.held.len() - start - text.rest.len())));
                    }
                }
            }
            place = place_after(place, character);
        }
        (self.held.len(), Err(Miss::Mismatch))
    }

    fn mark_at(&self, text: &mut Cursor, place: Place) -> Parsed<Mark> {
        if self.format.has_headers {
            let is_first = self.section == Section::Start && place == Place::AnswerStart;
            return Ok(match harmony::read(text, is_first, !self.tools.0.is_empty())? {
                Header::Thinking => Mark::Opens(Section::Thinking),
                Header::Content => Mark::Opens(Section::Content),
                Header::Call(call) => Mark::Calls(vec![call]),
            });
        }
        let [opening, closing] = self.format.thinking;
        let is_thinking = self.section == Section::Thinking;
        if self.section == Section::Start && place == Place::AnswerStart && text.accept(opening)? {
            return Ok(Mark::Opens(Section::Thinking));
        }
        if is_thinking && text.accept(closing)? {
            return Ok(Mark::Opens(Section::Content));
        }
        // Thinking is full of names and JSON, so only tags count there.
        let place = if is_thinking { Place::Anywhere } else { place };
        for (opening, least_place, syntax) in &self.openings {
            if place < *least_place || !text.sees(opening)? {
                continue;
            }
            let mut after = *text;
            let found = match syntax.read(&mut after, &self.tools) {
                Err(Miss::Mismatch) => continue,
                other => other?,
            };
            let is_offered = found.calls.iter().all(|call| self.tools.find(&call.name).is_some());
            if is_offered || found.is_regular && !is_thinking {
                *text = after;
                return Ok(Mark::Calls(found.calls));
            }
        }
        Err(Miss::Mismatch)
    }
}

fn place_after(place: Place, character: char) -> Place {
    match character {
        '\n' if place == Place::Anywhere => Place::LineStart,
        _ if character.is_whitespace() => place,
        _ => Place::Anywhere,
    }
}
