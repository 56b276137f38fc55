//! Drafts what followed the latest tokens when they occurred before, in the prompt or the answer.

use std::collections::HashMap;

use super::{
    drafter::{Drafter, Limits, Query, RequestId},
    tree::Tree,
};
use crate::{error::Result, runtime::is_picture_hash};

const LONGEST_MATCH: usize = 12;
/// So many earlier occurrences are followed.
const SOURCES: usize = 4;
/// How often a match of each length goes on, before this text has shown its own habits.
const PRIOR: [f32; LONGEST_MATCH] = [0.1, 0.25, 0.4, 0.5, 0.58, 0.65, 0.7, 0.74, 0.77, 0.8, 0.83, 0.88];
const PRIOR_WEIGHT: f32 = 6.0;

#[derive(Default)]
pub struct Ngram {
    /// For each length of match, how often the best one went on, and how often that was seen.
    outcomes: [(f32, f32); LONGEST_MATCH],
    /// Each request's last best guess: where its tokens would stand, where they came from, and its match's length.
    guesses: HashMap<RequestId, (usize, usize, usize)>,
}

impl Ngram {
    fn chance(&self, matched: usize) -> f32 {
        let class = matched.min(LONGEST_MATCH) - 1;
        let (hits, trials) = self.outcomes[class];
        (hits + PRIOR[class] * PRIOR_WEIGHT) / (trials + PRIOR_WEIGHT)
    }

    /// Scores the last guess against what came, whether or not it was drafted.
    fn learn(&mut self, id: RequestId, history: &[u32]) {
        let Some((place, source, matched)) = self.guesses.remove(&id) else { return };
        for step in 0..history.len().saturating_sub(place) {
            let hit = history[place + step] == history[source + step];
            let (hits, trials) = &mut self.outcomes[(matched + step).min(LONGEST_MATCH) - 1];
            *hits = *hits * 0.99 + f32::from(hit);
            *trials = *trials * 0.99 + 1.0;
            if !hit {
                break;
            }
        }
    }
    fn tree_for(&mut self, &Query { id, history, depth, .. }: &Query, limits: Limits) -> Tree {
        self.learn(id, history);
        let matched = |end: usize| {
            history[..end]
                .iter()
                .rev()
                .zip(history.iter().rev())
                .take(LONGEST_MATCH)
                .take_while(|(a, b)| a == b)
                .count()
        };
        let mut sources: Vec<_> =
            (1..history.len()).map(|end| (matched(end), end)).filter(|source| source.0 > 0).collect();
        sources.sort_unstable_by(|a, b| b.cmp(a));
        self.guesses.extend(sources.first().map(|&(matched, end)| (id, (history.len(), end, matched))));

        let mut tree = Tree::default();
        for &(matched, end) in sources.iter().take(SOURCES) {
            let mut parent = None;
            // A match that runs into the present is a loop, which goes round again.
            let following = history[end..].iter().cycle().take_while(|&&token| !is_picture_hash(token));
            for (step, &token) in following.take(depth as usize).enumerate() {
                let before = parent.map_or(1.0, |parent: usize| tree.nodes[parent].probability);
                let taken: f32 =
                    tree.nodes.iter().filter(|node| node.parent == parent).map(|node| node.probability).sum();
                let chance = self.chance(matched + step) * (1.0 - taken / before);
                parent = Some(match tree.child(parent, token) {
                    Some(known) => known,
                    None if before * chance > limits.least_probability => tree.add(parent, token, chance),
                    None => break,
                });
            }
        }
        tree
    }
}

impl Drafter for Ngram {
    fn propose(&mut self, queries: &[Query], limits: Limits) -> Result<Vec<Tree>> {
        Ok(queries.iter().map(|query| self.tree_for(query, limits)).collect())
    }

    fn forget(&mut self, id: RequestId) {
        self.guesses.remove(&id);
    }
}
