//! Shares one pass's rows out: decoding first, then drafts, then prefill. Runs it, and takes its tokens.

use std::time::Instant;

use super::{
    answer::FinishReason,
    job::{Event, Listener, Notice, Running},
    pooling::Pooler,
    queue::Scheduler,
};
use crate::{
    draft::{Cost, Drafter, Query, Tree, keep_best_nodes},
    error::Result,
    kv::Growth,
    plan::{Capacity, Load},
    runtime::{Detail, Forward, Logits, Output, PassSize, Run},
};

const MAX_DRAFT_DEPTH: usize = 24;
/// After this long, compiling kernels is too small a part of a pass to matter.
const LONG_PASS_SECONDS: f64 = 2.0;

/// What each job gets of a pass. Jobs are named by their places among the running.
#[derive(Default)]
struct Shares {
    decoding: Vec<usize>,
    /// For each of those.
    trees: Vec<Tree>,
    /// With their counts of rows.
    prefilling: Vec<(usize, usize)>,
}

impl Shares {
    fn nodes(&self) -> usize {
        self.trees.iter().map(|tree| tree.nodes.len()).sum()
    }

    fn prefill_rows(&self) -> usize {
        self.prefilling.iter().map(|share| share.1).sum()
    }

    fn size(&self) -> PassSize {
        let decode_rows = self.decoding.len() + self.nodes();
        let roots = self.trees.iter().filter(|tree| !tree.nodes.is_empty()).count();
        PassSize {
            draft_rows: (roots + self.nodes()) as u32,
            ..PassSize::new(decode_rows + self.prefill_rows(), decode_rows + self.prefilling.len())
        }
    }

    /// Each job's place and rows.
    fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        let decoding =
            self.decoding.iter().zip(&self.trees).map(|(&place, tree)| (place, 1 + tree.nodes.len()));
        decoding.chain(self.prefilling.iter().copied())
    }

    fn growth(&self, running: &[Running]) -> Vec<Growth> {
        self.rows().map(|(place, rows)| (running[place].sequence, rows as u32)).collect()
    }

    fn limit_prefill(&mut self, mut rows: usize) {
        for (_, share) in &mut self.prefilling {
            *share = rows.min(*share);
            rows -= *share;
        }
        self.prefilling.retain(|share| share.1 > 0);
    }

    /// Gives up what a pass cannot carry.
    fn fit(&mut self, capacity: Capacity) {
        let logit_rows = capacity.logit_rows as usize;
        self.decoding.truncate(logit_rows);
        self.trees.truncate(logit_rows);
        let spare_rows = logit_rows - self.decoding.len();
        let nodes = spare_rows.min(self.nodes());
        keep_best_nodes(&mut self.trees, nodes);
        while self.size().draft_rows > capacity.draft_rows {
            let nodes = self.nodes() - 1;
            keep_best_nodes(&mut self.trees, nodes);
        }
        self.prefilling.truncate(spare_rows - self.nodes());
        self.limit_prefill(capacity.rows as usize - self.decoding.len() - self.nodes());
    }
}

impl Scheduler {
    pub(super) fn run_pass(&mut self, listener: Listener) -> Result<()> {
        let warm_up = self.runtime.device.warm_up_count();
        let mut shares = self.share_out()?;
        if shares.rows().next().is_none() {
            return Ok(());
        }
        self.shrink_drafts_to_budget(&mut shares)?;
        let publishes = self.policy.keeps_prefixes || !self.waiting.is_empty();
        let mut forward =
            self.runtime.reserve(&shares.growth(&self.running), shares.size(), self.policy.retention())?;
        shares.fit(forward.capacity());

        let start = Instant::now();
        let before = forward.monitor().trace.counts();
        for (place, _) in shares.rows() {
            self.running[place].job.started.get_or_insert((start, before));
        }
        let mut drafter = self.speculation.as_mut().map(|speculation| &mut *speculation.drafter);
        let hidden_rows = drafter.as_ref().map_or(0, |drafter| drafter.hidden_rows());
        let outputs = execute(&mut forward, &self.running, &shares, hidden_rows, listener)?;
        let (decoded, prefilled) = outputs.split_at(shares.decoding.len());
        let accepted = verify(&mut forward, &mut self.running, &shares, decoded, drafter.as_deref_mut())?;
        for (&(place, rows), output) in shares.prefilling.iter().zip(prefilled) {
            let running = &mut self.running[place];
            match &mut running.job.pooler {
                Some(pooler) => pooler.add(&output.hidden, rows, running.computed == 0),
                None => {
                    drafter.iter_mut().for_each(|drafter| drafter.observe(running.job.id, &output.hidden))
                }
            }
            advance_prefill(&mut forward, running, rows, output, publishes)?;
        }

        let counts = forward.monitor().trace.counts().since(&before);
        let cost =
            Cost::of(start.elapsed().as_secs_f64(), &counts, forward.plan().dense.buckets.total_bytes());
        let is_warm = warm_up == self.runtime.device.warm_up_count();
        self.learn(&shares, accepted, cost, is_warm);
        for &(place, _) in &shares.prefilling {
            if self.running[place].pauses.contains(&self.running[place].computed) {
                self.save(place, true);
            }
        }
        Ok(())
    }

    fn share_out(&mut self) -> Result<Shares> {
        let mut shares = Shares::default();
        for (place, running) in
            self.running.iter().enumerate().filter(|(_, running)| !running.job.is_finished())
        {
            match running.is_decoding() {
                true => shares.decoding.push(place),
                false => shares.prefilling.push((place, running.pending())),
            }
        }
        if self.policy.paces_prefill && !shares.decoding.is_empty() {
            if self.prefill.favours_short_prompts() {
                shares.prefilling.sort_by_key(|share| share.1);
            }
            shares.limit_prefill(self.prefill.rows(shares.prefill_rows()));
        }
        // The kernels take a node to see all its ancestors, so none may lie beyond a sliding window.
        let window = self.runtime.kv.shape.shortest_window().unwrap_or(u32::MAX);
        let queries = Vec::from_iter(shares.decoding.iter().map(|&place| {
            let job = &self.running[place].job;
            // Nor may one make its sequence a long one.
            let short_room = self
                .runtime
                .kv
                .shape
                .most_short_tokens
                .and_then(|most| most.checked_sub(job.tokens.len() as u32));
            let depth = window.min(job.answer.tokens_left().min(MAX_DRAFT_DEPTH) as u32) - 1;
            let depth = depth.min(short_room.unwrap_or(u32::MAX));
            Query { id: job.id, history: &job.tokens, sampler: &job.answer.sampler, depth }
        }));
        shares.trees = match &mut self.speculation {
            Some(speculation) => {
                let context = queries.first().map_or(0, |query| query.history.len() as u32);
                let division = self.runtime.division();
                speculation
                    .policy
                    .predict_with(|rows| division?.predicted_seconds(Load::decoding(rows, context)));
                speculation.propose(&queries)?
            }
            None => queries.iter().map(|_| Tree::default()).collect(),
        };
        if shares.nodes() > 0 && self.runtime.planner.program.needs_drafts_in_a_chain() {
            shares.trees.iter_mut().for_each(|tree| *tree = tree.best_chain());
        }
        Ok(shares)
    }

    fn shrink_drafts_to_budget(&mut self, shares: &mut Shares) -> Result<()> {
        while let (Some(speculation), nodes @ 1..) = (&mut self.speculation, shares.nodes()) {
            match self.runtime.reserve(&shares.growth(&self.running), shares.size(), self.policy.retention())
            {
                Err(error) if error.is_lack_of_memory() => speculation.most_nodes = nodes / 2,
                outcome => return outcome.map(drop),
            }
            keep_best_nodes(&mut shares.trees, speculation.most_nodes);
        }
        Ok(())
    }

    fn learn(&mut self, shares: &Shares, accepted: usize, cost: Cost, is_warm: bool) {
        let seconds = (is_warm || cost.seconds >= LONG_PASS_SECONDS).then_some(cost.seconds);
        match shares.prefill_rows() {
            0 => {
                let Some(seconds) = seconds else { return };
                self.prefill.record_plain(seconds);
                self.speculation
                    .iter_mut()
                    .for_each(|speculation| speculation.record(&shares.trees, accepted, cost, is_warm));
            }
            rows if shares.decoding.is_empty() => self.prefill.record_prefill(rows, cost.busy_seconds),
            rows => self.prefill.record_mixed(rows, seconds),
        }
    }
}

/// Row 0 of a tree's run is its root, the last token, and row n + 1 is node n.
fn row_of(node: Option<usize>) -> u32 {
    node.map_or(0, |node| node as u32 + 1)
}

/// Gives an output for each of the shares' jobs, in their order.
fn execute(
    forward: &mut Forward,
    running: &[Running],
    shares: &Shares,
    hidden_rows: usize,
    listener: Listener,
) -> Result<Vec<Output>> {
    let trees = Vec::from_iter(shares.decoding.iter().zip(&shares.trees).map(|(&place, tree)| {
        let root = running[place].job.tokens[running[place].computed];
        let tokens = Vec::from_iter([root].into_iter().chain(tree.nodes.iter().map(|node| node.token)));
        let parents =
            Vec::from_iter([None].into_iter().chain(tree.nodes.iter().map(|node| Some(row_of(node.parent)))));
        (tokens, parents)
    }));
    let runs = shares.rows().enumerate().map(|(number, (place, rows))| {
        let Running { job, sequence, computed, .. } = &running[place];
        let run = match trees.get(number) {
            Some((tokens, parents)) => Run {
                parents: (rows > 1).then_some(&parents[..]),
                hidden_rows: if hidden_rows > 0 { rows } else { 0 },
                ..Run::new(*sequence, tokens, Logits::All)
            },
            None => {
                let later_rows = job.tokens.len() - computed - rows;
                let hidden_rows = job.pooler.as_ref().map_or(hidden_rows, Pooler::rows);
                let logits =
                    if later_rows == 0 && job.pooler.is_none() { Logits::Last } else { Logits::None };
                Run {
                    hidden_rows: hidden_rows.saturating_sub(later_rows).min(rows),
                    ..Run::new(*sequence, &job.tokens[*computed..][..rows], logits)
                }
            }
        };
        let detail = if job.answer.needs_logits() { Detail::Whole } else { Detail::None };
        Run { detail, earlier: &job.tokens[..*computed], multimodal: Some(&job.pictures), ..run }
    });
    forward.pass(&Vec::from_iter(runs), &mut |done| {
        for (place, rows) in shares.rows() {
            let Running { job, computed, .. } = &running[place];
            let prompt_done = (*computed as f32 + done * rows as f32) / job.tokens.len() as f32;
            listener(
                job.id,
                Notice::Event(if job.drawn > 0 { Event::Pass(done) } else { Event::Prompt(prompt_done) }),
            );
        }
    })
}

/// Draws each token just as a plain pass would, and goes on while the tree has foreseen it. Gives how
/// many drafted tokens were right.
fn verify(
    forward: &mut Forward,
    running: &mut [Running],
    shares: &Shares,
    outputs: &[Output],
    mut drafter: Option<&mut (dyn Drafter + 'static)>,
) -> Result<usize> {
    let mut paths = Vec::new();
    for ((&place, tree), output) in shares.decoding.iter().zip(&shares.trees).zip(outputs) {
        let Running { job, sequence, computed, .. } = &mut running[place];
        let hidden_width = output.hidden.len() / output.summaries.len();
        let mut path = Vec::new();
        let mut node = None;
        while path.is_empty() || (node.is_some() && !job.is_finished()) {
            let row = row_of(node) as usize;
            path.push(row as u32);
            drafter.iter_mut().for_each(|drafter| {
                drafter.observe(job.id, &output.hidden[row * hidden_width..][..hidden_width])
            });
            node = job.draw(output, row)?.and_then(|token| tree.child(node, token));
        }
        *computed += path.len();
        job.passes += 1;
        job.drafted += tree.nodes.len();
        job.accepted += path.len() - 1;
        if !tree.nodes.is_empty() {
            paths.push((*sequence, path));
        }
    }
    forward.accept(&paths)?;
    Ok(paths.iter().map(|(_, path)| path.len() - 1).sum())
}

fn advance_prefill(
    forward: &mut Forward,
    running: &mut Running,
    rows: usize,
    output: &Output,
    publishes: bool,
) -> Result<()> {
    running.computed += rows;
    let is_snapshot = running.snapshots().any(|length| length == running.computed);
    let Running { job, sequence, computed, .. } = running;
    job.passes += usize::from(job.drawn > 0);
    job.pictures.forget_before(*computed);
    if publishes && job.drawn == 0 || is_snapshot {
        forward.kv.publish(*sequence, &job.tokens[..*computed], is_snapshot);
    }
    match job.pooler {
        _ if *computed < job.tokens.len() => Ok(()),
        Some(_) => {
            job.first_token = Some(Instant::now());
            job.answer.finish(FinishReason::Stop)
        }
        None => job.draw(output, 0).map(drop),
    }
}
