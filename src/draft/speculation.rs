//! A drafter, and the decision how much it drafts for each pass.

use std::time::Instant;

use super::{
    drafter::{Drafter, Limits, Query},
    policy::{Cost, DraftPolicy},
    tree::{Tree, keep_best_nodes},
};
use crate::{backend::tables::MAX_DRAFT_ROWS, error::Result};

pub struct Speculation {
    pub name: &'static str,
    pub drafter: Box<dyn Drafter>,
    /// The drafted tokens of each request, if the user fixed them.
    fixed_nodes: Option<usize>,
    pub policy: DraftPolicy,
    /// What the budget has been found to hold, for the requests that run now.
    pub most_nodes: usize,
    /// When drafting began for the coming pass, if it did.
    drafting_since: Option<Instant>,
}

impl Speculation {
    pub fn new(
        name: &'static str,
        drafter: Box<dyn Drafter>,
        fixed_nodes: Option<u32>,
        policy: DraftPolicy,
    ) -> Self {
        let fixed_nodes = fixed_nodes.map(|nodes| nodes as usize);
        Self { name, drafter, fixed_nodes, policy, most_nodes: usize::MAX, drafting_since: None }
    }

    /// A tree for each query, which may be empty.
    pub fn propose(&mut self, queries: &[Query]) -> Result<Vec<Tree>> {
        let start = Instant::now();
        let room = (MAX_DRAFT_ROWS as usize).saturating_sub(queries.len()).min(self.most_nodes);
        let limits = match self.fixed_nodes {
            _ if room == 0 || queries.iter().all(|query| query.depth == 0) => None,
            Some(nodes) => Some(Limits { nodes, least_probability: 0.0, token_seconds: f64::INFINITY }),
            None => self.policy.limits(queries.len()),
        };
        self.drafting_since = limits.map(|_| start);
        let Some(limits) = limits else { return Ok(queries.iter().map(|_| Tree::default()).collect()) };
        // Requests differ in how well they can be foreseen, so each may draft more than an even share.
        let limits = Limits { nodes: limits.nodes.min(room).min(2 * room.div_ceil(queries.len())), ..limits };
        let mut trees =
            Vec::from_iter(self.drafter.propose(queries, limits)?.iter().map(|tree| tree.best(limits.nodes)));
        let worthwhile = match self.fixed_nodes {
            Some(_) => room,
            None => self.policy.best_size(&trees, start.elapsed().as_secs_f64()),
        };
        keep_best_nodes(&mut trees, room.min(worthwhile));
        Ok(trees)
    }

    /// Learns from a pass that held nothing but these trees and their roots. One that compiled kernels
    /// or loaded weights is not `typical` of what drafting saves.
    pub fn record(&mut self, trees: &[Tree], accepted: usize, cost: Cost, typical: bool) {
        let rows = trees.iter().map(|tree| 1 + tree.nodes.len()).sum();
        self.policy.record_pass(rows, cost);
        if let Some(start) = self.drafting_since.filter(|_| typical) {
            self.policy.record_draft(trees, accepted, start.elapsed().as_secs_f64());
        }
    }
}
