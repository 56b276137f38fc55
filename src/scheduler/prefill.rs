//! How many rows of prompts may join a pass while other requests decode.
//!
//! It is learnt from the clock. Where a pass waits for weights anyway, more rows cost little, and the
//! allowance soon covers a whole prompt.

/// A pass with prefill should take so many times as long as one without.
const TARGET_RATIO: f64 = 2.4;
const LIMIT_RATIO: f64 = 2.9;
/// Until a plain pass has been timed, prompts of so many rows in all go through, and longer ones wait.
const SHORT_ROWS: usize = 64;
/// After so many passes with prefill, one goes without, to be timed.
const REFRESH_PASSES: u32 = 32;

#[derive(Default)]
pub struct PrefillBudget {
    plain_seconds: Option<f64>,
    /// What a row of prefill keeps the processor busy for.
    row_seconds: Option<f64>,
    /// For the prompts that are under way.
    rows: Option<f64>,
    passes_since_plain: u32,
}

impl PrefillBudget {
    pub fn rows(&self, pending_rows: usize) -> usize {
        match self.plain_seconds {
            None if pending_rows <= SHORT_ROWS => pending_rows,
            None => 0,
            Some(_) if self.passes_since_plain >= REFRESH_PASSES => 0,
            Some(plain) => self.allowance(plain).round().max(1.0) as usize,
        }
    }

    /// Long prompts and short ones take turns to go first, so that neither waits for all of the other.
    pub fn favours_short_prompts(&self) -> bool {
        self.passes_since_plain.is_multiple_of(2)
    }

    fn allowance(&self, plain_seconds: f64) -> f64 {
        let first_guess =
            || self.row_seconds.map_or(4.0, |row| ((TARGET_RATIO - 1.0) * plain_seconds / row).max(2.0));
        self.rows.unwrap_or_else(first_guess)
    }

    /// A pass of decoding alone.
    pub fn record_plain(&mut self, seconds: f64) {
        let known = self.plain_seconds.get_or_insert(seconds);
        // Other programs can only make a pass slower, so a fast one is the more believable.
        *known += (seconds - *known) * if seconds < *known { 0.6 } else { 0.3 };
        if std::mem::take(&mut self.passes_since_plain) == 0 {
            self.rows = None;
        }
    }

    /// A pass with so many rows of prefill, for which the processor was busy so long.
    pub fn record_prefill(&mut self, rows: usize, busy_seconds: f64) {
        if rows >= 8 {
            self.row_seconds = Some(busy_seconds / rows as f64);
        }
    }

    /// A pass of both. It has no `seconds` if it was untypical.
    pub fn record_mixed(&mut self, rows: usize, seconds: Option<f64>) {
        self.passes_since_plain += 1;
        let Some((plain, seconds)) = self.plain_seconds.zip(seconds) else { return };
        let allowance = self.allowance(plain);
        let growth = (TARGET_RATIO - 1.0) * plain / (seconds - plain).max(0.0);
        // Rows that hid behind a wait may all cost time once there are more.
        let safe_growth = LIMIT_RATIO * plain / seconds;
        let affordable = rows as f64 * growth.min(safe_growth).clamp(0.25, LIMIT_RATIO);
        // Fewer rows than were allowed say nothing of more, unless they were too slow already.
        let is_telling = 2.0 * rows as f64 >= allowance || affordable < rows as f64;
        self.rows = Some(if is_telling { affordable.max(1.0) } else { allowance });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of each pass that a prompt of 1,500 tokens takes, where a plain pass takes 1.
    fn passes(seconds_for: impl Fn(f64) -> f64, row_seconds: f64) -> Vec<f64> {
        let mut budget = PrefillBudget::default();
        budget.record_prefill(16, 16.0 * row_seconds);
        let mut left = 1500;
        let mut times = Vec::new();
        while left > 0 {
            let rows = budget.rows(left).min(left);
            let seconds = seconds_for(rows as f64);
            if rows == 0 {
                budget.record_plain(seconds)
            } else {
                budget.record_mixed(rows, Some(seconds))
            }
            times.push(seconds);
            left -= rows;
        }
        times
    }

    #[test]
    fn where_rows_cost_time_the_others_keep_their_pace() {
        let times = passes(|rows| 1.0 + 0.05 * rows, 0.06);
        assert!(times.iter().all(|&seconds| seconds < 3.0) && times.len() < 60, "{times:?}");
    }

    #[test]
    fn where_a_pass_waits_for_weights_a_prompt_takes_few() {
        let times = passes(|rows| (0.004 * (1.0 + rows)).max(1.0), 0.02);
        assert!(times.iter().all(|&seconds| seconds < 3.0) && times.len() <= 7, "{times:?}");
    }
}
