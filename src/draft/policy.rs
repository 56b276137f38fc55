//! Learns what a pass of so many rows costs here, and sizes the trees from that.

use super::{drafter::Limits, tree::Tree};
use crate::trace::Counts;

/// Passes of 1, 2, 4 ... 128 rows. A kernel takes about as long for any count in a class.
const CLASSES: usize = 8;
/// More would hardly lengthen the accepted path.
const MAX_TREE_NODES: usize = 63;
/// A tree must promise this much more than a plain pass does.
const MARGIN: f64 = 1.05;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub seconds: f64,
    /// All the time that the processor computed.
    pub busy_seconds: f64,
    /// The part of that for dense weights.
    pub gpu_seconds: f64,
    /// The part in which the GPU had nothing to do, and that more rows could fill.
    pub idle_seconds: f64,
    /// The part that grows with the number of experts that the rows choose.
    pub expert_seconds: f64,
}

impl Cost {
    /// Shares a pass's waiting and computing out among experts and dense weights, by their bytes.
    pub fn of(seconds: f64, counts: &Counts, dense_bytes: u64) -> Self {
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let stalled = (seconds - counts.kernel_seconds()).min(counts.stall_seconds).max(0.0);
        let uploaded =
            share(counts.expert_bytes - counts.expert_vram_bytes, counts.upload_bytes.max(counts.read_bytes))
                .min(1.0);
        let computed = share(counts.expert_bytes, counts.expert_bytes + dense_bytes);
        Self {
            seconds,
            busy_seconds: counts.kernel_seconds(),
            gpu_seconds: counts.kernel_seconds() * (1.0 - computed),
            idle_seconds: stalled * (1.0 - uploaded),
            expert_seconds: stalled * uploaded + counts.kernel_seconds() * computed,
        }
    }
}

pub struct DraftPolicy {
    measured: [Option<Cost>; CLASSES],
    /// The cost model's seconds, where it divides the passes. They say how one class relates to another.
    predicted: Option<[f64; CLASSES]>,
    /// What a row adds to the GPU's time for one, until that is measured.
    row_share: f64,
    /// The share of the experts that a row chooses.
    expert_share: f64,
    /// The accepted and the promised tokens of recent passes.
    accepted: f64,
    promised: f64,
    /// The seconds that recent drafts saved, or lost.
    balance: f64,
    resting_passes: u32,
    next_rest: u32,
}

fn class_of(rows: usize) -> usize {
    (rows.next_power_of_two().ilog2() as usize).min(CLASSES - 1)
}

impl DraftPolicy {
    pub fn new(is_software: bool, expert_share: f64) -> Self {
        let row_share = if is_software { 0.2 } else { 0.08 };
        Self {
            measured: [None; CLASSES],
            predicted: None,
            row_share,
            expert_share,
            accepted: 4.0,
            promised: 4.0,
            balance: 0.0,
            resting_passes: 0,
            next_rest: 8,
        }
    }

    pub fn predict_with(&mut self, seconds_for_rows: impl Fn(u32) -> Option<f64>) {
        let seconds = (0..CLASSES).map(|class| seconds_for_rows(1 << class)).collect::<Option<Vec<_>>>();
        self.predicted = seconds.and_then(|seconds| seconds.try_into().ok());
    }

    pub fn record_pass(&mut self, rows: usize, cost: Cost) {
        let known = self.measured[class_of(rows)].get_or_insert(cost);
        // Other programs can only make a pass slower, so a fast one is the more believable.
        let weight = if cost.seconds < known.seconds { 0.6 } else { 0.2 };
        known.seconds += weight * (cost.seconds - known.seconds);
        known.gpu_seconds += weight * (cost.gpu_seconds - known.gpu_seconds);
        known.idle_seconds += weight * (cost.idle_seconds - known.idle_seconds);
        known.expert_seconds += weight * (cost.expert_seconds - known.expert_seconds);
    }

    /// Measured, or else carried up from the nearest smaller class, whose idle time more rows fill first.
    fn seconds(&self, class: usize) -> Option<f64> {
        let (near, cost) = (0..=class).rev().find_map(|near| Some((near, self.measured[near]?)))?;
        let work = |class: usize| 1.0 + self.row_share * f64::from((1 << class) - 1);
        let more = cost.gpu_seconds * (work(class) / work(near) - 1.0);
        // Rows that chose at random would touch so many experts; real ones touch no more.
        let touched = |class: usize| (1.0 - (1.0 - self.expert_share).powi(1 << class)).max(f64::EPSILON);
        let more_experts = cost.expert_seconds * (touched(class) / touched(near) - 1.0);
        let estimate = match self.predicted {
            Some(predicted) => cost.seconds * predicted[class] / predicted[near],
            None => cost.seconds + (more - cost.idle_seconds).max(0.05 * more) + more_experts,
        };
        // A larger pass that was measured bounds a smaller one that was not, or not lately.
        Some(self.measured[class + 1..].iter().flatten().map(|cost| cost.seconds).fold(estimate, f64::min))
    }

    /// How far the drafter's probabilities are borne out.
    fn trust(&self) -> f64 {
        (self.accepted / self.promised).clamp(0.05, 1.5)
    }

    /// For so many requests. Nothing, until a plain pass has been timed or while drafting rests.
    pub fn limits(&mut self, requests: usize) -> Option<Limits> {
        if self.resting_passes > 0 {
            self.resting_passes -= 1;
            return None;
        }
        let own = class_of(requests);
        let plain = self.measured[own].and(self.seconds(own))?;
        // A node must add a larger share to the pass's tokens than its row adds to its time.
        let row_cost = |class: usize| {
            Some((self.seconds(class)? / plain - 1.0) * requests as f64 / ((1 << class) - requests) as f64)
        };
        let least_cost = (own + 1..CLASSES).filter_map(row_cost).fold(1.0, f64::min);
        Some(Limits {
            nodes: MAX_TREE_NODES,
            least_probability: (least_cost / self.trust()).clamp(0.002, 0.9) as f32,
            // Where drafting works, a pass already gives a few tokens.
            token_seconds: self.trust() * plain / (3 * requests) as f64,
        })
    }

    /// How many of the trees' best nodes give the most tokens a second.
    pub fn best_size(&self, trees: &[Tree], drafting_seconds: f64) -> usize {
        let requests = trees.len();
        let probabilities = probabilities(trees);
        let rate = |nodes: usize| {
            let tokens = requests as f64 + self.trust() * probabilities[..nodes].iter().sum::<f64>();
            self.seconds(class_of(requests + nodes))
                .map_or(0.0, |seconds| tokens / (seconds + drafting_seconds))
        };
        let sizes =
            (0..CLASSES).map(|class| probabilities.len().min((1usize << class).saturating_sub(requests)));
        let better =
            |best: (usize, f64), nodes: usize| if rate(nodes) > best.1 { (nodes, rate(nodes)) } else { best };
        sizes.fold((0, MARGIN * rate(0)), better).0
    }

    /// `seconds` covers the drafting and its pass. If drafts keep losing time they rest, ever longer.
    pub fn record_draft(&mut self, trees: &[Tree], accepted: usize, seconds: f64) {
        self.accepted = 0.9 * self.accepted + accepted as f64 + 0.05;
        self.promised = 0.9 * self.promised + probabilities(trees).iter().sum::<f64>() + 0.05;
        let Some(plain) = self.seconds(class_of(trees.len())) else { return };
        self.balance = 0.9 * self.balance + (1.0 + accepted as f64 / trees.len() as f64) * plain - seconds;
        if self.balance < -2.0 * plain {
            self.balance = 0.0;
            self.resting_passes = self.next_rest;
            self.next_rest = (2 * self.next_rest).min(256);
        } else if self.balance > 4.0 * plain {
            self.next_rest = 8;
        }
    }
}

/// The tokens that each node should yield, the most first.
fn probabilities(trees: &[Tree]) -> Vec<f64> {
    let mut all =
        Vec::from_iter(trees.iter().flat_map(|tree| &tree.nodes).map(|node| f64::from(node.probability)));
    all.sort_unstable_by(|a, b| b.total_cmp(a));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(chance: f32) -> Tree {
        let mut tree = Tree::default();
        (0..40).fold(None, |parent, token| Some(tree.add(parent, token, chance)));
        tree
    }

    fn after_a_plain_pass(gpu_seconds: f64) -> DraftPolicy {
        let mut policy = DraftPolicy::new(true, 0.0);
        assert!(policy.limits(1).is_none());
        policy.record_pass(
            1,
            Cost { seconds: 1.0, gpu_seconds, idle_seconds: 1.0 - gpu_seconds, ..Cost::default() },
        );
        policy
    }

    #[test]
    fn trees_fill_idle_time_and_shrink_to_nothing_without_it() {
        let waiting = after_a_plain_pass(0.02);
        let busy = after_a_plain_pass(1.0);
        assert!(waiting.best_size(&[chain(0.8)], 0.0) >= 15);
        assert_eq!(busy.best_size(&[chain(0.8)], 0.0), 3);
        assert_eq!(busy.best_size(&[chain(0.2)], 0.0), 0);
    }

    #[test]
    fn a_wait_for_experts_is_no_idle_time_since_more_rows_need_more_of_them() {
        let waiting =
            Counts { gpu_seconds: 0.02, stall_seconds: 0.98, upload_bytes: 1000, ..Counts::default() };
        let size = |expert_share, expert_bytes| {
            let mut policy = DraftPolicy::new(true, expert_share);
            policy.record_pass(1, Cost::of(1.0, &Counts { expert_bytes, ..waiting }, 1000));
            policy.best_size(&[chain(0.8)], 0.0)
        };
        assert!(size(0.0, 0) >= 15);
        assert_eq!(size(1.0 / 16.0, 1000), 0);
    }

    #[test]
    fn requests_share_the_rows_that_pay() {
        let mut policy = DraftPolicy::new(true, 0.0);
        policy
            .record_pass(4, Cost { seconds: 1.0, gpu_seconds: 0.02, idle_seconds: 0.98, ..Cost::default() });
        assert!(policy.limits(4).is_some() && policy.limits(40).is_none());
        assert!(policy.best_size(&[0.8, 0.8, 0.1, 0.8].map(chain), 0.0) >= 28);
    }

    #[test]
    fn the_cost_model_sizes_drafts_where_there_is_one() {
        let mut policy = after_a_plain_pass(1.0);
        policy.predict_with(|rows| Some(f64::from(rows.max(8))));
        assert_eq!(policy.best_size(&[chain(0.8)], 0.0), 7);
    }

    #[test]
    fn a_measurement_overrules_the_estimate() {
        let mut policy = after_a_plain_pass(0.02);
        policy.record_pass(4, Cost { seconds: 3.0, gpu_seconds: 3.0, ..Cost::default() });
        assert_eq!(policy.best_size(&[chain(0.8)], 0.0), 1);
    }

    #[test]
    fn drafts_that_lose_time_are_rested() {
        let mut policy = after_a_plain_pass(1.0);
        (0..3).for_each(|_| policy.record_draft(&[chain(0.5)], 0, 2.0));
        assert_eq!((0..9).map(|_| policy.limits(1).is_some()).position(|drafts| drafts), Some(8));
    }
}
