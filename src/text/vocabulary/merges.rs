//! BPE merges, for vocabularies that store only a ranking.

use std::collections::HashSet;

/// SentencePiece and tiktoken join the neighbours that make the best token. As a list of merges, that is
/// every way to cut each token into two others, best token first.
pub fn merges<'a>(ranked: impl Iterator<Item = &'a str> + Clone) -> Vec<(String, String)> {
    let tokens: HashSet<&str> = ranked.clone().collect();
    ranked
        .flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)))
        .filter(|(left, right)| tokens.contains(left) && tokens.contains(right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect()
}
