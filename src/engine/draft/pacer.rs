//! Learns what a pass of so many rows costs here, and sizes each tree from that.

use super::{Limits, tree::Tree};
use crate::trace::Counts;

/// Passes of 1, 2, 4 ... 64 rows. A kernel takes about as long for any count in a class.
const CLASSES: usize = 7;
/// A tree must promise this much more than a plain pass does.
const MARGIN: f64 = 1.05;
/// After this long, compiling pipelines is too small a part of a pass to matter.
const LONG_PASS_SECONDS: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub seconds: f64,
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
        let stalled = (seconds - counts.gpu_seconds).min(counts.stall_seconds).max(0.0);
        let travelled = share(counts.expert_bytes - counts.expert_vram_bytes, counts.upload_bytes).min(1.0);
        let computed = share(counts.expert_bytes, counts.expert_bytes + dense_bytes);
        Self {
            seconds,
            gpu_seconds: counts.gpu_seconds * (1.0 - computed),
            idle_seconds: stalled * (1.0 - travelled),
            expert_seconds: stalled * travelled + counts.gpu_seconds * computed,
        }
    }
}

pub struct Pacer {
    measured: [Option<Cost>; CLASSES],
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

impl Pacer {
    pub fn new(is_software: bool, expert_share: f64) -> Self {
        let row_share = if is_software { 0.2 } else { 0.08 };
        Self {
            measured: [None; CLASSES],
            row_share,
            expert_share,
            accepted: 4.0,
            promised: 4.0,
            balance: 0.0,
            resting_passes: 0,
            next_rest: 8,
        }
    }

    /// A pass that compiled pipelines or loaded weights is not `typical`.
    pub fn record_pass(&mut self, rows: usize, cost: Cost, typical: bool) {
        if !typical && cost.seconds < LONG_PASS_SECONDS {
            return;
        }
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
        let estimate = cost.seconds + (more - cost.idle_seconds).max(0.05 * more) + more_experts;
        // A larger pass that was measured bounds a smaller one that was not, or not lately.
        Some(self.measured[class + 1..].iter().flatten().map(|cost| cost.seconds).fold(estimate, f64::min))
    }

    /// How far the drafter's probabilities are borne out.
    fn trust(&self) -> f64 {
        (self.accepted / self.promised).clamp(0.05, 1.5)
    }

    /// Nothing, until a plain pass has been timed or while drafting rests.
    pub fn limits(&mut self, depth: u32) -> Option<Limits> {
        if self.resting_passes > 0 {
            self.resting_passes -= 1;
            return None;
        }
        let plain = self.measured[0].and(self.seconds(0))?;
        let row_costs = (1..CLASSES)
            .filter_map(|class| Some((self.seconds(class)? / plain - 1.0) / f64::from((1 << class) - 1)));
        let least_probability = (row_costs.fold(1.0, f64::min) / self.trust()).clamp(0.002, 0.9) as f32;
        // Where drafting works, a pass already gives a few tokens.
        Some(Limits {
            nodes: (1 << (CLASSES - 1)) - 1,
            depth,
            least_probability,
            token_seconds: self.trust() * plain / 3.0,
        })
    }

    /// How many of a ranked tree's nodes give the most tokens a second.
    pub fn best_size(&self, tree: &Tree, drafting_seconds: f64) -> usize {
        let rate = |class: usize| {
            let nodes = tree.nodes.len().min((1 << class) - 1);
            let tokens = 1.0 + self.trust() * promise(tree, nodes);
            let margin = if class == 0 { MARGIN } else { 1.0 };
            (nodes, self.seconds(class).map_or(0.0, |seconds| margin * tokens / (seconds + drafting_seconds)))
        };
        (0..CLASSES).map(rate).fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best }).0
    }

    /// `seconds` covers the drafting and its pass. If drafts keep losing time they rest, ever longer.
    pub fn record_draft(&mut self, tree: &Tree, accepted: usize, seconds: f64) {
        self.accepted = 0.9 * self.accepted + accepted as f64 + 0.05;
        self.promised = 0.9 * self.promised + promise(tree, tree.nodes.len()) + 0.05;
        let Some(plain) = self.seconds(0) else { return };
        self.balance = 0.9 * self.balance + (1 + accepted) as f64 * plain - seconds;
        if self.balance < -2.0 * plain {
            self.balance = 0.0;
            self.resting_passes = self.next_rest;
            self.next_rest = (2 * self.next_rest).min(256);
        } else if self.balance > 4.0 * plain {
            self.next_rest = 8;
        }
    }
}

/// The tokens that the first nodes should yield.
fn promise(tree: &Tree, nodes: usize) -> f64 {
    tree.nodes[..nodes].iter().map(|node| f64::from(node.probability)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(chance: f32) -> Tree {
        let mut tree = Tree::default();
        (0..40).fold(None, |parent, token| Some(tree.add(parent, token, chance)));
        tree
    }

    fn after_a_plain_pass(gpu_seconds: f64) -> Pacer {
        let mut pacer = Pacer::new(true, 0.0);
        assert!(pacer.limits(16).is_none());
        pacer.record_pass(
            1,
            Cost { seconds: 1.0, gpu_seconds, idle_seconds: 1.0 - gpu_seconds, ..Cost::default() },
            true,
        );
        pacer
    }

    #[test]
    fn trees_fill_idle_time_and_shrink_to_nothing_without_it() {
        let waiting = after_a_plain_pass(0.02);
        let busy = after_a_plain_pass(1.0);
        assert!(waiting.best_size(&chain(0.8), 0.0) >= 15);
        assert_eq!(busy.best_size(&chain(0.8), 0.0), 3);
        assert_eq!(busy.best_size(&chain(0.2), 0.0), 0);
    }

    #[test]
    fn a_wait_for_experts_is_no_idle_time_since_more_rows_need_more_of_them() {
        let waiting =
            Counts { gpu_seconds: 0.02, stall_seconds: 0.98, upload_bytes: 1000, ..Counts::default() };
        let size = |expert_share, expert_bytes| {
            let mut pacer = Pacer::new(true, expert_share);
            pacer.record_pass(1, Cost::of(1.0, &Counts { expert_bytes, ..waiting }, 1000), true);
            pacer.best_size(&chain(0.8), 0.0)
        };
        assert!(size(0.0, 0) >= 15);
        assert_eq!(size(1.0 / 16.0, 1000), 0);
    }

    #[test]
    fn a_measurement_overrules_the_estimate() {
        let mut pacer = after_a_plain_pass(0.02);
        pacer.record_pass(4, Cost { seconds: 3.0, gpu_seconds: 3.0, ..Cost::default() }, true);
        assert_eq!(pacer.best_size(&chain(0.8), 0.0), 1);
    }

    #[test]
    fn drafts_that_lose_time_are_rested() {
        let mut pacer = after_a_plain_pass(1.0);
        (0..3).for_each(|_| pacer.record_draft(&chain(0.5), 0, 2.0));
        assert_eq!((0..9).map(|_| pacer.limits(16).is_some()).position(|drafts| drafts), Some(8));
    }
}
