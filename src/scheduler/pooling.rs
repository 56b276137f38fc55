//! Makes one vector of a prompt's final hidden states.

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Mean,
    LastToken,
}

pub struct Pooler {
    pub pooling: Pooling,
    sum: Vec<f32>,
}

impl Pooler {
    pub fn new(pooling: Pooling) -> Self {
        Self { pooling, sum: Vec::new() }
    }

    /// How many of a prompt's last rows count.
    pub fn rows(&self) -> usize {
        if self.pooling == Pooling::Mean { usize::MAX } else { 1 }
    }

    /// A job that was preempted starts again.
    pub fn add(&mut self, hidden: &[f32], rows: usize, is_start: bool) {
        if is_start || self.pooling == Pooling::LastToken {
            self.sum.clear();
        }
        let width = hidden.len() / rows.min(self.rows());
        self.sum.resize(width, 0.0);
        for row in hidden.chunks(width.max(1)) {
            self.sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    }

    /// Its length means nothing.
    pub fn finish(self) -> Result<Vec<f32>> {
        if self.sum.iter().all(|value| value.is_finite()) {
            Ok(self.sum)
        } else {
            Err(Error::NonFiniteLogits)
        }
    }
}
