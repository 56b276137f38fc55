//! An answer as a row of blocks, which is how Anthropic's API and the Responses API see it.

use crate::text::{Piece, ToolCall};

#[derive(Clone)]
pub enum Block {
    Thinking(String),
    Text(String),
    Call(ToolCall),
}

/// With the block's place.
pub enum Step {
    Open(usize),
    Add(usize, String),
    Close(usize),
}

#[derive(Default)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    pub fn add(&mut self, piece: &Piece) -> Vec<Step> {
        let last = self.0.len().saturating_sub(1);
        match (piece, self.0.last_mut()) {
            (Piece::Thinking(more), Some(Block::Thinking(text)))
            | (Piece::Content(more), Some(Block::Text(text))) => {
                *text += more;
                vec![Step::Add(last, more.clone())]
            }
            (Piece::Thinking(text), _) => self.open(Block::Thinking(text.clone()), text.clone()),
            (Piece::Content(text), _) => self.open(Block::Text(text.clone()), text.clone()),
            (Piece::Calls(calls, _), _) => {
                let open = |call: &ToolCall| {
                    self.open(Block::Call(call.clone()), serde_json::json!(call.arguments).to_string())
                };
                calls.iter().flat_map(open).collect()
            }
            (Piece::Layout(_), _) => Vec::new(),
        }
    }

    fn open(&mut self, block: Block, text: String) -> Vec<Step> {
        let place = self.0.len();
        let closing = self.close();
        self.0.push(block);
        closing.into_iter().chain([Step::Open(place), Step::Add(place, text)]).collect()
    }

    pub fn close(&self) -> Option<Step> {
        self.0.len().checked_sub(1).map(Step::Close)
    }

    pub fn has_calls(&self) -> bool {
        self.0.iter().any(|block| matches!(block, Block::Call(_)))
    }
}
