//! Drafts with a small model, or with the checkpoint's own multi-token prediction (MTP) head.
//!
//! Both grow the trees in rounds: each round is one pass of the drafter over the most probable
//! nodes, of any request, that have no children yet.

use std::{collections::HashMap, time::Instant};

use super::{
    drafter::{Drafter, Limits, Query, RequestId},
    tree::Tree,
};
use crate::{
    backend::{Device, kernel::Candidate, tables::MAX_DRAFT_ROWS},
    error::Result,
    kv::SequenceId,
    runtime::{Detail, Forward, Logits, PassSize, Retention, Run, Runtime},
};

pub const ROUND_ROWS: u32 = 16;
const CHILDREN: usize = 12;
/// A drafter's own probabilities understate how often its best guess is the model's too.
const SHARPENING: f32 = 1.0 / 0.6;
/// Of a long prompt, an MTP head sees only the end.
const MAX_WAITING_ROWS: usize = 2048;

/// What the drafter keeps for one request.
#[derive(Default)]
struct Follower {
    sequence: Option<SequenceId>,
    /// The tokens that the sequence holds.
    fed: Vec<u32>,
    /// For an MTP head: the model's hidden states that it has not been given yet.
    waiting: Vec<f32>,
}

/// One request's tree as it grows.
struct Growing<'a> {
    query: &'a Query<'a>,
    sequence: SequenceId,
    /// What the sequence lacks of the history, with an MTP head's hidden state for each.
    new_tokens: Vec<u32>,
    new_hidden: Vec<f32>,
    tree: Tree,
    /// The nodes that have been run, in that order.
    expanded: Vec<usize>,
    /// An MTP head's hidden states: the root's, then those nodes'.
    states: Vec<f32>,
}

pub struct Neural {
    pub runtime: Runtime,
    followers: HashMap<RequestId, Follower>,
    /// Of the hidden state that an MTP head takes with each token; 0 for a small model.
    hidden_width: usize,
    /// The tokens that both it and the model have, whose vocabularies may be padded differently.
    vocabulary: u32,
    retention: Retention,
    round_seconds: f64,
}

impl Neural {
    pub fn new(runtime: Runtime, is_mtp: bool, vocabulary: u32, keeps_prefixes: bool) -> Self {
        let program = &runtime.planner.program;
        Self {
            hidden_width: if is_mtp { program.embedding.cols() as usize } else { 0 },
            vocabulary: vocabulary.min(program.vocabulary()),
            runtime,
            followers: HashMap::new(),
            retention: Retention { least_tokens: 0, fills_spare_memory: keeps_prefixes },
            round_seconds: 0.0,
        }
    }

    /// `None` if it has nothing new to go on, or no room for it.
    fn start<'a>(&mut self, query: &'a Query<'a>) -> Option<Growing<'a>> {
        let program = &self.runtime.planner.program;
        let history = query.history;
        if query.depth == 0 {
            return None;
        }
        let follower = self.followers.entry(query.id).or_default();
        let kv = &mut self.runtime.kv;
        let sequence = *follower.sequence.get_or_insert_with(|| {
            let known = if self.hidden_width > 0 { &[] } else { &history[..history.len() - 1] };
            let sequence = kv.open(known, 0);
            follower.fed = history[..kv.get(sequence).length as usize].to_vec();
            sequence
        });
        let new_hidden = std::mem::take(&mut follower.waiting);
        // An MTP head pairs each hidden state with the token after it.
        let count = new_hidden
            .len()
            .checked_div(self.hidden_width)
            .unwrap_or_else(|| history.len() - follower.fed.len());
        if count == 0 || follower.fed.len() + count >= program.max_context as usize {
            return None;
        }
        let new = &history[history.len() - count..];
        follower.fed.extend(new);
        let new_tokens =
            new.iter().map(|&token| if token < program.embedding.row_count() { token } else { 0 }).collect();
        Some(Growing {
            query,
            sequence,
            new_tokens,
            new_hidden,
            tree: Tree::default(),
            expanded: Vec::new(),
            states: Vec::new(),
        })
    }

    fn grow(&mut self, growing: &mut [Growing], limits: Limits) -> Result<()> {
        let nodes_each = (2 * limits.nodes as u32).min(MAX_DRAFT_ROWS);
        let growth = Vec::from_iter(
            growing.iter().map(|one| (one.sequence, one.new_tokens.len() as u32 + nodes_each)),
        );
        let new_tokens: usize = growing.iter().map(|one| one.new_tokens.len()).sum();
        let size = PassSize {
            rows: (new_tokens.min(256) as u32).max(MAX_DRAFT_ROWS),
            logit_rows: ROUND_ROWS.max(growing.len() as u32),
            draft_rows: MAX_DRAFT_ROWS,
        };
        let device = self.runtime.device.clone();
        let forward = self.runtime.reserve(&growth, size, self.retention)?;
        let mut rounds = Rounds {
            forward,
            hidden_width: self.hidden_width,
            vocabulary: self.vocabulary,
            nodes_each: nodes_each as usize,
        };
        rounds.catch_up(growing)?;
        rounds.run(growing, limits, &*device, &mut self.round_seconds)
    }

    fn close(&mut self, follower: &Follower, is_sound: bool) {
        match follower.sequence {
            Some(sequence) if is_sound && self.hidden_width == 0 => {
                self.runtime.kv.close_and_keep(sequence, &follower.fed)
            }
            Some(sequence) => self.runtime.kv.close(sequence),
            None => {}
        }
    }
}

impl Drafter for Neural {
    fn propose(&mut self, queries: &[Query], limits: Limits) -> Result<Vec<Tree>> {
        let mut growing = Vec::from_iter(queries.iter().filter_map(|query| self.start(query)));
        if !growing.is_empty()
            && let Err(error) = self.grow(&mut growing, limits)
        {
            std::mem::take(&mut self.followers).values().for_each(|follower| self.close(follower, false));
            self.runtime.kv.clear_prefixes();
            // If its share of the memory is full, the answers can go on without it.
            if !error.is_lack_of_memory() {
                return Err(error);
            }
        }
        let mut growing = growing.into_iter().peekable();
        Ok(queries
            .iter()
            .map(|query| {
                growing.next_if(|one| one.query.id == query.id).map(|one| one.tree).unwrap_or_default()
            })
            .collect())
    }

    fn hidden_rows(&self) -> usize {
        if self.hidden_width > 0 { MAX_WAITING_ROWS } else { 0 }
    }

    fn observe(&mut self, id: RequestId, hidden: &[f32]) {
        let waiting = &mut self.followers.entry(id).or_default().waiting;
        waiting.extend(hidden);
        waiting.drain(..waiting.len().saturating_sub(MAX_WAITING_ROWS * self.hidden_width));
    }

    fn forget(&mut self, id: RequestId) {
        self.followers.remove(&id).inspect(|follower| self.close(follower, true));
    }
}

/// The drafter's passes for one proposal.
struct Rounds<'a> {
    forward: Forward<'a>,
    hidden_width: usize,
    vocabulary: u32,
    nodes_each: usize,
}

impl Rounds<'_> {
    /// Brings the sequences up to date, and gives each root its children.
    fn catch_up(&mut self, growing: &mut [Growing]) -> Result<()> {
        let capacity = self.forward.capacity();
        let width = self.hidden_width;
        let mut next = 0;
        let mut done = 0;
        while next < growing.len() {
            let first = next;
            let mut runs = Vec::new();
            let mut room = capacity.rows as usize;
            while let Some(one) =
                growing.get(next).filter(|_| room > 0 && runs.len() < capacity.logit_rows as usize)
            {
                let rows = done..one.new_tokens.len().min(done + room);
                let is_last = rows.end == one.new_tokens.len();
                runs.push(Run {
                    detail: Detail::Candidates,
                    hidden_rows: usize::from(is_last && width > 0),
                    extra_input: &one.new_hidden[rows.start * width..rows.end * width],
                    ..Run::new(
                        one.sequence,
                        &one.new_tokens[rows.clone()],
                        if is_last { Logits::Last } else { Logits::None },
                    )
                });
                room -= rows.len();
                next += usize::from(is_last);
                done = if is_last { 0 } else { rows.end };
            }
            let outputs = self.forward.pass(&runs, &mut |_| {})?;
            for (one, output) in growing[first..next].iter_mut().zip(outputs) {
                self.add_children(one, None, output.candidates_of(0));
                one.states = output.hidden;
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        growing: &mut [Growing],
        limits: Limits,
        device: &dyn Device,
        round_seconds: &mut f64,
    ) -> Result<()> {
        let capacity = self.forward.capacity();
        let mut room = capacity.draft_rows as usize;
        loop {
            let frontiers = growing
                .iter()
                .enumerate()
                .flat_map(|(request, one)| self.frontier(one, limits).map(move |node| (request, node)));
            let mut round = Vec::from_iter(frontiers);
            let probability =
                |&(request, node): &(usize, usize)| growing[request].tree.nodes[node].probability;
            round.sort_by(|a, b| probability(b).total_cmp(&probability(a)));
            round.truncate(room.min(capacity.logit_rows as usize));
            let promise: f32 = round.iter().map(|node| 0.7 * probability(node)).sum();
            if round.is_empty() || f64::from(promise) * limits.token_seconds < *round_seconds {
                // A round that was slow once must not rule all later ones out.
                *round_seconds *= 0.95;
                return Ok(());
            }
            room -= round.len();
            round.sort_by_key(|node| node.0);
            let start = Instant::now();
            let warm_up = device.warm_up_count();
            self.expand(growing, &round)?;
            if warm_up == device.warm_up_count() {
                *round_seconds = round_seconds.midpoint(start.elapsed().as_secs_f64());
            }
        }
    }

    /// The nodes whose children could be among the tree's best.
    fn frontier<'a>(&self, one: &'a Growing, limits: Limits) -> impl Iterator<Item = usize> + use<'a> {
        let ranking = one.tree.ranking(limits.nodes);
        let last = ranking.get(limits.nodes - 1).map_or(0.0, |&node| one.tree.nodes[node].probability);
        let depth = one.query.depth;
        let (nodes, expanded) = (&one.tree.nodes, &one.expanded);
        let is_worthwhile = move |place: &usize| {
            let node = nodes[*place];
            !expanded.contains(place)
                && node.depth < depth
                && 0.8 * node.probability > last.max(limits.least_probability)
        };
        ranking.into_iter().filter(is_worthwhile).take(self.nodes_each - one.expanded.len())
    }

    /// Runs these nodes, each with its request's number, and gives them their children.
    fn expand(&mut self, growing: &mut [Growing], round: &[(usize, usize)]) -> Result<()> {
        let width = self.hidden_width;
        let by_request = || round.chunk_by(|a, b| a.0 == b.0);
        let inputs = Vec::from_iter(by_request().map(|nodes| {
            let one = &growing[nodes[0].0];
            let nodes = || nodes.iter().map(|&(_, node)| one.tree.nodes[node]);
            let place =
                |parent| one.expanded.iter().position(|&known| known == parent).map(|place| place as u32);
            let parents = Vec::from_iter(nodes().map(|node| node.parent.and_then(place)));
            let state = |parent: &Option<u32>| {
                &one.states[parent.map_or(0, |place| place as usize + 1) * width..][..width]
            };
            let hidden = Vec::from_iter(parents.iter().flat_map(state).copied());
            (one.sequence, Vec::from_iter(nodes().map(|node| node.token)), parents, hidden)
        }));
        let runs = inputs.iter().map(|(sequence, tokens, parents, hidden)| Run {
            detail: Detail::Candidates,
            hidden_rows: if width > 0 { tokens.len() } else { 0 },
            parents: Some(parents),
            extra_input: hidden,
            ..Run::new(*sequence, tokens, Logits::All)
        });
        for (nodes, output) in by_request().zip(self.forward.pass(&Vec::from_iter(runs), &mut |_| {})?) {
            let one = &mut growing[nodes[0].0];
            for (row, &(_, node)) in nodes.iter().enumerate() {
                self.add_children(one, Some(node), output.candidates_of(row));
                one.expanded.push(node);
            }
            one.states.extend(output.hidden);
        }
        Ok(())
    }

    fn add_children(&self, one: &mut Growing, parent: Option<usize>, candidates: &[Candidate]) {
        let ahead = parent.map_or(0, |parent| one.tree.nodes[parent].depth);
        let score = |candidate: &Candidate| {
            SHARPENING * one.query.sampler.foresee(ahead, candidate.token, candidate.logit)
        };
        let known = candidates.iter().filter(|candidate| candidate.token < self.vocabulary);
        let mut scores = Vec::from_iter(known.map(|candidate| (candidate.token, score(candidate))));
        scores.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let weight = |score: f32| (score - scores[0].1).exp();
        let total: f32 = scores.iter().map(|&(_, score)| weight(score)).sum();
        for &(token, score) in scores.iter().take(CHILDREN) {
            // However sure the drafter is, the model may disagree.
            one.tree.add(parent, token, 0.95 * weight(score) / total);
        }
    }
}
