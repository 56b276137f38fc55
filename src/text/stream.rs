//! Turns an answer's tokens into pieces: decodes them, parts them, and stops at a stop string.

use super::{
    decoder::TextDecoder,
    reply::{Ending, Piece, ReplyReader},
    stop::StopScanner,
};
use crate::error::Result;

pub struct PieceStream {
    pub decoder: TextDecoder,
    /// Without one, the whole answer is content.
    pub reader: Option<ReplyReader>,
    /// It sees only the content.
    pub scanner: StopScanner,
}

impl PieceStream {
    pub fn push(&mut self, token: u32) -> Result<Vec<Piece>> {
        let Some(special) = self.decoder.hidden_text(token).filter(|text| self.scanner.mentions(text)) else {
            let text = self.decoder.push(token)?;
            return Ok(self.part(text));
        };
        let special = special.to_owned();
        let Some(held) = self.reader.as_mut().map_or(Some(Vec::new()), ReplyReader::pause_content) else {
            return Ok(Vec::new());
        };
        let mut pieces = self.scan(held);
        pieces.extend(content(self.scanner.push_hidden(&special)));
        Ok(pieces)
    }

    /// All that was held back.
    pub fn finish(&mut self, ending: Ending) -> Result<Vec<Piece>> {
        let text = self.decoder.finish()?;
        let mut pieces = self.part(text);
        let held = self.reader.as_mut().map_or(Vec::new(), |reader| reader.finish(ending));
        pieces.extend(self.scan(held));
        pieces.extend(content(self.scanner.flush()));
        Ok(pieces)
    }

    fn part(&mut self, text: String) -> Vec<Piece> {
        let pieces = match &mut self.reader {
            Some(reader) => reader.push(&text),
            None => vec![Piece::Content(text)],
        };
        self.scan(pieces)
    }

    fn scan(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        let mut passed = Vec::new();
        for piece in pieces {
            match piece {
                _ if self.scanner.has_stopped() => break,
                Piece::Content(text) => passed.extend(content(self.scanner.push(&text))),
                other => passed.extend(content(self.scanner.flush()).into_iter().chain([other])),
            }
        }
        passed
    }
}

fn content(text: String) -> Option<Piece> {
    (!text.is_empty()).then_some(Piece::Content(text))
}
