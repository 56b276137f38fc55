//! Tables beside the embedding, whose rows the host reads from the file for each token.

use super::{ids::ActivationId, weight::Weight};

#[derive(Clone, Debug)]
pub struct Lookup {
    pub table: Weight,
    /// Without these, a token's row is that of its own number.
    pub ngrams: Option<Ngrams>,
    pub scale: f32,
    /// It is kept, and holds a token's rows one after another.
    pub output: ActivationId,
    /// The first that reads them.
    pub stage: usize,
}

/// Each head hashes a token with some before it, into its own part of a table.
#[derive(Clone, Debug)]
pub struct Ngrams {
    /// For the token, and for each before it.
    pub multipliers: Vec<i64>,
    /// By head. The first heads hash two tokens, as many again hash three, and so on.
    pub sizes: Vec<i64>,
    pub offsets: Vec<i64>,
    /// No n-gram reaches back past it, and it stands in for what is missing.
    pub end_token: u32,
}

impl Ngrams {
    /// `latest` starts with the token, and goes back from there.
    pub fn rows(&self, mut latest: impl Iterator<Item = u32>) -> Vec<u32> {
        let heads_each = self.sizes.len() / (self.multipliers.len() - 1);
        let mut hash = i64::from(latest.next().unwrap_or(self.end_token)).wrapping_mul(self.multipliers[0]);
        let mut earlier = latest.take_while(|&token| token != self.end_token).fuse();
        let mut rows = Vec::new();
        for &multiplier in &self.multipliers[1..] {
            hash ^= i64::from(earlier.next().unwrap_or(self.end_token)).wrapping_mul(multiplier);
            let heads = rows.len()..rows.len() + heads_each;
            rows.extend(heads.map(|head| (hash.rem_euclid(self.sizes[head]) + self.offsets[head]) as u32));
        }
        rows
    }
}
