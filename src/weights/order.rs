//! The order in which a streamer will be asked for its buckets.

use crate::plan::Layout;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Order {
    /// They ascend.
    pub buckets: Vec<usize>,
    /// In every pass, and not just this once.
    pub repeats: bool,
}

impl Order {
    pub fn once(buckets: Vec<usize>) -> Self {
        Self { buckets, repeats: false }
    }

    pub fn cycle(buckets: Vec<usize>) -> Self {
        Self { buckets, repeats: true }
    }

    pub fn whole_cycle(layout: &Layout) -> Self {
        Self::cycle((0..layout.tiers.len()).collect())
    }

    /// From this bucket to the end of the pass.
    pub fn rest(&self, first: usize) -> &[usize] {
        &self.buckets[self.buckets.partition_point(|&bucket| bucket < first)..]
    }

    /// From this bucket on, once around.
    pub fn upcoming(&self, first: usize) -> impl Iterator<Item = usize> {
        let rest = self.rest(first);
        let next_pass = if self.repeats { self.buckets.len() - rest.len() } else { 0 };
        rest.iter().chain(&self.buckets[..next_pass]).copied()
    }
}
