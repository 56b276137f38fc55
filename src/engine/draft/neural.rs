//! Drafts with a small model, or with the checkpoint's own multi-token prediction (MTP) head.
//!
//! Both grow the tree in rounds: each round is one pass of the drafter over the most probable
//! nodes that have no children yet.

use std::time::Instant;

use super::{Drafter, Limits, tree::Tree};
use crate::{
    engine::sampling::Sampler,
    error::Result,
    executor::{Executor, Logits, MAX_BRANCH, Run, SequenceId},
    kernels::logits::CANDIDATES,
};

pub const ROUND_ROWS: u32 = 16;
const CHILDREN: usize = 12;
/// A drafter's own probabilities understate how often its best guess is the model's too.
const SHARPENING: f32 = 1.0 / 0.6;
/// Of a long prompt, an MTP head sees only the end.
const MAX_WAITING_ROWS: usize = 2048;

pub struct Neural {
    pub executor: Executor,
    sequence: SequenceId,
    /// The tokens that the sequence holds.
    fed: Vec<u32>,
    /// For an MTP head: the model's hidden states that it has not been given yet.
    waiting: Option<Vec<f32>>,
    /// The model's, which may be padded differently.
    vocabulary: u32,
    round_seconds: f64,
}

impl Neural {
    pub fn new(mut executor: Executor, is_mtp: bool, vocabulary: u32) -> Self {
        let sequence = executor.sequences.open();
        Self {
            executor,
            sequence,
            fed: Vec::new(),
            waiting: is_mtp.then(Vec::new),
            vocabulary,
            round_seconds: 0.0,
        }
    }

    fn hidden_width(&self) -> usize {
        if self.waiting.is_some() { self.executor.planner.program.embedding.cols() as usize } else { 0 }
    }

    /// Keeps only the first tokens.
    fn rewind(&mut self, kept: usize) {
        let is_recurrent = self.executor.planner.program.is_recurrent();
        let sequences = &mut self.executor.sequences;
        let kept = if is_recurrent { 0 } else { kept };
        let shorter =
            if kept > 0 { sequences.fork(self.sequence, kept as u32, false) } else { sequences.open() };
        sequences.close(std::mem::replace(&mut self.sequence, shorter));
        self.fed.truncate(kept);
    }

    /// Brings the sequence up to date, so that the last pass's logits follow `history`. Gives the
    /// last row's hidden state and the nodes that there is room for.
    pub fn catch_up(&mut self, history: &[u32]) -> Result<(Vec<f32>, u32)> {
        let width = self.hidden_width();
        let program = self.executor.planner.program.clone();
        let hidden = self.waiting.as_mut().map(std::mem::take).unwrap_or_default();
        // The head pairs each hidden state with the token after it.
        let new = match hidden.len().checked_div(width) {
            Some(rows) => &history[history.len() - rows..],
            None => {
                let common =
                    self.fed.iter().zip(&history[..history.len() - 1]).take_while(|(a, b)| a == b).count();
                if common < self.fed.len() {
                    self.rewind(common);
                }
                &history[self.fed.len()..]
            }
        };
        if new.is_empty() || self.fed.len() + new.len() >= program.max_context as usize {
            return Ok((Vec::new(), 0));
        }
        let known: Vec<u32> =
            new.iter().map(|&token| if token < program.embedding.row_count() { token } else { 0 }).collect();
        let capacity =
            self.executor.reserve_branch(self.sequence, known.len() as u32, MAX_BRANCH, ROUND_ROWS)?;
        let mut last = Vec::new();
        for (index, tokens) in known.chunks(capacity.chunk_rows as usize).enumerate() {
            let start = index * capacity.chunk_rows as usize;
            let logits = if start + tokens.len() == known.len() { Logits::Last } else { Logits::None };
            let hidden = &hidden[start * width..][..tokens.len() * width];
            self.executor.pass(&[Run { hidden, ..Run::new(self.sequence, tokens, logits) }], &mut |_| {})?;
            if width > 0 && logits == Logits::Last {
                self.executor.hidden(tokens.len() as u32 - 1..tokens.len() as u32, &mut last)?;
            }
        }
        self.fed.extend(new);
        Ok((last, capacity.branch_rows))
    }

    /// Runs nodes of the branch, and gives their hidden states.
    pub fn run_nodes(&mut self, tokens: &[u32], parents: &[Option<u32>], hidden: &[f32]) -> Result<Vec<f32>> {
        let run = Run { parents: Some(parents), hidden, ..Run::new(self.sequence, tokens, Logits::All) };
        self.executor.pass(&[run], &mut |_| {})?;
        let mut states = Vec::new();
        if self.waiting.is_some() {
            self.executor.hidden(0..tokens.len() as u32, &mut states)?;
        }
        Ok(states)
    }

    /// Gives each of these nodes its likeliest children, from the last pass's rows of logits.
    fn sprout(&mut self, tree: &mut Tree, parents: &[Option<usize>], sampler: &Sampler) -> Result<()> {
        let vocabulary = self.vocabulary.min(self.executor.planner.program.vocabulary());
        for (&parent, candidates) in
            parents.iter().zip(self.executor.candidates(parents.len())?.chunks(CANDIDATES))
        {
            let ahead = parent.map_or(0, |parent| tree.nodes[parent].depth);
            let known = candidates.iter().filter(|candidate| candidate.token < vocabulary);
            let mut scores: Vec<_> =
                known.map(|c| (c.token, SHARPENING * sampler.foresee(ahead, c.token, c.logit))).collect();
            scores.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
            let weight = |score: f32| (score - scores[0].1).exp();
            let total: f32 = scores.iter().map(|&(_, score)| weight(score)).sum();
            // However sure the drafter is, the model may disagree.
            scores
                .iter()
                .take(CHILDREN)
                .for_each(|&(token, score)| _ = tree.add(parent, token, 0.95 * weight(score) / total));
        }
        Ok(())
    }

    fn grow(&mut self, history: &[u32], limits: Limits, sampler: &Sampler) -> Result<Tree> {
        let mut tree = Tree::default();
        let width = self.hidden_width();
        let (mut states, room) = self.catch_up(history)?;
        if room == 0 {
            return Ok(tree);
        }
        self.sprout(&mut tree, &[None], sampler)?;
        // The tree's nodes that have been run, in the branch's order. `states` has the root's first.
        let mut branch: Vec<usize> = Vec::new();
        loop {
            let ranking = tree.ranking(limits.nodes);
            let last = ranking.get(limits.nodes - 1).map_or(0.0, |&node| tree.nodes[node].probability);
            let is_worthwhile = |node: &usize| {
                let node = tree.nodes[*node];
                node.depth < limits.depth && 0.8 * node.probability > last.max(limits.least_probability)
            };
            let most = ROUND_ROWS.min(room - branch.len() as u32) as usize;
            let round: Vec<_> = ranking
                .into_iter()
                .filter(|node| !branch.contains(node))
                .filter(is_worthwhile)
                .take(most)
                .collect();
            let promise: f32 = round.iter().map(|&node| 0.7 * tree.nodes[node].probability).sum();
            if round.is_empty() || f64::from(promise) * limits.token_seconds < self.round_seconds {
                // A round that was slow once must not rule all later ones out.
                self.round_seconds *= 0.95;
                return Ok(tree);
            }
            let start = Instant::now();
            let compiled = self.executor.commands.gpu.pipeline_count();
            let place = |node| branch.iter().position(|&known| known == node).map(|place| place as u32);
            let parents: Vec<_> = round.iter().map(|&node| tree.nodes[node].parent.and_then(place)).collect();
            let hidden = parents
                .iter()
                .flat_map(|parent| &states[parent.map_or(0, |place| place as usize + 1) * width..][..width]);
            let tokens = Vec::from_iter(round.iter().map(|&node| tree.nodes[node].token));
            let hidden = Vec::from_iter(hidden.copied());
            states.extend(self.run_nodes(&tokens, &parents, &hidden)?);
            self.sprout(&mut tree, &Vec::from_iter(round.iter().copied().map(Some)), sampler)?;
            branch.extend(round);
            if compiled == self.executor.commands.gpu.pipeline_count() {
                self.round_seconds = self.round_seconds.midpoint(start.elapsed().as_secs_f64());
            }
        }
    }
}

impl Drafter for Neural {
    fn propose(&mut self, history: &[u32], limits: Limits, sampler: &Sampler) -> Result<Tree> {
        self.grow(history, limits, sampler).or_else(|error| {
            self.rewind(0);
            // If its share of the memory is full, the answer can go on without it.
            if error.is_lack_of_memory() { Ok(Tree::default()) } else { Err(error) }
        })
    }

    fn observe(&mut self, model: &mut Executor, rows: &[u32]) -> Result<()> {
        let most = MAX_WAITING_ROWS * self.hidden_width();
        let Some(waiting) = &mut self.waiting else { return Ok(()) };
        for run in rows[rows.len().saturating_sub(MAX_WAITING_ROWS)..].chunk_by(|a, b| a + 1 == *b) {
            model.hidden(run[0]..run[0] + run.len() as u32, waiting)?;
        }
        waiting.drain(..waiting.len().saturating_sub(most));
        Ok(())
    }

    fn restart(&mut self) {
        if let Some(waiting) = &mut self.waiting {
            waiting.clear();
            self.rewind(0);
        }
    }
}
