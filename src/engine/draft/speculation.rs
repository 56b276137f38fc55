//! One decoding step with a drafter: propose, score, and keep the accepted path.

use std::time::Instant;

use super::{
    Drafter, Limits,
    pacer::{Cost, Pacer},
    tree::Tree,
};
use crate::{
    engine::job::{Job, JobId},
    error::Result,
    executor::{Executor, Logits, Run},
    program::Op,
};

const MAX_DEPTH: u32 = 24;

pub struct Speculation {
    pub name: &'static str,
    drafter: Box<dyn Drafter>,
    /// The drafted rows in a pass, if the user fixed them.
    fixed_nodes: Option<usize>,
    pacer: Pacer,
    /// What the budget has been found to hold.
    most_nodes: usize,
    /// The job that the drafter has followed, and to which of its tokens.
    followed: Option<(JobId, usize)>,
}

impl Speculation {
    pub fn new(
        name: &'static str,
        drafter: Box<dyn Drafter>,
        fixed_nodes: Option<u32>,
        pacer: Pacer,
    ) -> Self {
        let fixed_nodes = fixed_nodes.map(|nodes| nodes as usize);
        Self { name, drafter, fixed_nodes, pacer, most_nodes: usize::MAX, followed: None }
    }

    /// Tells the drafter of the last pass's rows that have just joined a job's sequence.
    pub fn observe(&mut self, executor: &mut Executor, job: &Job, rows: &[u32]) -> Result<()> {
        if self.followed.replace((job.id, job.computed)) != Some((job.id, job.computed - rows.len())) {
            self.drafter.restart();
            self.most_nodes = usize::MAX;
        }
        self.drafter.observe(executor, rows)
    }

    fn limits(&mut self, executor: &Executor, job: &Job) -> Option<Limits> {
        // The kernels take a node to see all its ancestors, so none may lie beyond a sliding window.
        let windows = executor.planner.program.ops().filter_map(|op| match op {
            Op::Attention { shape, .. } => shape.window,
            _ => None,
        });
        let tokens_left = (job.answer.max_tokens - job.answer.token_ids.len()).min(MAX_DEPTH as usize) as u32;
        let depth = windows.fold(tokens_left, u32::min) - 1;
        let limits = match self.fixed_nodes {
            Some(nodes) => Limits { nodes, depth, least_probability: 0.0, token_seconds: f64::INFINITY },
            None => self.pacer.limits(depth)?,
        };
        let nodes = limits.nodes.min(self.most_nodes);
        (depth > 0 && nodes > 0 && self.followed == Some((job.id, job.computed)))
            .then_some(Limits { nodes, ..limits })
    }

    /// Advances a job whose last token is the only one that is not computed.
    pub fn step(
        &mut self,
        executor: &mut Executor,
        job: &mut Job,
        progress: &mut dyn FnMut(f32),
    ) -> Result<()> {
        let start = Instant::now();
        let gpu = executor.commands.gpu.clone();
        let compiled = gpu.pipeline_count();
        let allocations = gpu.ledger.allocations();
        let limits = self.limits(executor, job);
        let mut tree = match limits {
            Some(limits) => {
                self.drafter.propose(&job.tokens, limits, &job.answer.sampler)?.best(limits.nodes)
            }
            None => Tree::default(),
        };
        if self.fixed_nodes.is_none() {
            tree.nodes.truncate(self.pacer.best_size(&tree, start.elapsed().as_secs_f64()));
        }
        self.make_room(executor, job, &mut tree)?;

        let before = executor.commands.trace.counts();
        let pass_start = Instant::now();
        let accepted = self.verify(executor, job, &tree, progress)?;
        job.drafted = job.drafted + tree.nodes.len();
        job.accepted = job.accepted + accepted;
        if self.fixed_nodes.is_none() {
            executor.commands.collect_timings()?;
            let counts = executor.commands.trace.counts().since(&before);
            let seconds = pass_start.elapsed().as_secs_f64();
            let typical = (compiled, allocations) == (gpu.pipeline_count(), gpu.ledger.allocations());
            let dense_bytes = executor.plan().map_or(0, |plan| plan.layout.parcels.total_bytes());
            self.pacer.record_pass(tree.nodes.len() + 1, Cost::of(seconds, &counts, dense_bytes), typical);
            if limits.is_some() && typical {
                self.pacer.record_draft(&tree, accepted, start.elapsed().as_secs_f64());
            }
        }
        Ok(())
    }

    /// Reserves the pass's memory, and cuts the tree to what the budget holds.
    fn make_room(&mut self, executor: &mut Executor, job: &Job, tree: &mut Tree) -> Result<()> {
        while !tree.nodes.is_empty() {
            let rows = tree.nodes.len() as u32 + 1;
            let room = match executor.reserve_branch(job.sequence(), 0, rows, rows) {
                Ok(capacity) => capacity.branch_rows.min(capacity.logit_rows),
                Err(error) if error.is_lack_of_memory() => rows / 2,
                Err(error) => return Err(error),
            };
            if room >= rows {
                return Ok(());
            }
            self.most_nodes = room as usize - 1;
            tree.nodes.truncate(self.most_nodes);
        }
        executor.reserve(&[(job.sequence(), 1)], 1).map(drop)
    }

    /// Draws each token just as a plain pass would, and goes on while the tree has foreseen it.
    /// Gives how many drafted tokens were right.
    fn verify(
        &mut self,
        executor: &mut Executor,
        job: &mut Job,
        tree: &Tree,
        progress: &mut dyn FnMut(f32),
    ) -> Result<usize> {
        // Row 0 is the last token, and row n + 1 is node n.
        let row_of = |node: Option<usize>| node.map_or(0, |node| node as u32 + 1);
        let tokens: Vec<u32> = job.tokens[job.computed..]
            .iter()
            .copied()
            .chain(tree.nodes.iter().map(|node| node.token))
            .collect();
        let parents: Vec<_> =
            std::iter::once(None).chain(tree.nodes.iter().map(|node| Some(row_of(node.parent)))).collect();
        let parents = (!tree.nodes.is_empty()).then_some(&parents[..]);
        let summaries = executor.pass(&[Run { parents, ..job.run(&tokens, Logits::All) }], progress)?;
        job.passes += 1;

        let mut path = Vec::new();
        let mut node = None;
        loop {
            path.push(row_of(node));
            let token = job.draw(executor, row_of(node) as usize, &summaries)?;
            node = tree.child(node, token);
            if node.is_none() || job.answer.finish_reason.is_some() {
                break;
            }
        }
        if parents.is_some() {
            executor.accept(job.sequence(), &path)?;
        }
        job.computed += path.len();
        self.observe(executor, job, &path)?;
        Ok(path.len() - 1)
    }
}
