//! Names each block of a sequence by all that decides its keys and values.

use std::hash::{Hash, Hasher};

use sha2::{Digest as _, Sha256};

pub const BLOCK_TOKENS: usize = 64;

pub type Digest = [u8; 32];
pub type Name = Digest;

struct Feed(Sha256);

impl Hasher for Feed {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        0
    }
}

/// Should another compiler feed it otherwise, that is only a miss.
pub fn digest_of(value: &impl Hash) -> Digest {
    let mut feed = Feed(Sha256::new());
    value.hash(&mut feed);
    feed.0.finalize().into()
}

/// For each whole block. Each of the `pictures` stands for some of the tokens, which are then passed over.
pub fn names(root: Digest, tokens: &[u32], pictures: &[(std::ops::Range<u32>, Digest)]) -> Vec<Name> {
    let mut last = root;
    let blocks = (0..).step_by(BLOCK_TOKENS).zip(tokens.chunks_exact(BLOCK_TOKENS));
    let name = |(start, block): (u32, &[u32])| {
        let end = start + BLOCK_TOKENS as u32;
        let own =
            Vec::from_iter(pictures.iter().filter(|(places, _)| places.start < end && places.end > start));
        let is_text = |place: &u32| !own.iter().any(|(places, _)| places.contains(place));
        let text = Vec::from_iter((start..).zip(block).filter(|(place, _)| is_text(place)));
        last = digest_of(&(last, text, own));
        last
    };
    blocks.map(name).collect()
}
