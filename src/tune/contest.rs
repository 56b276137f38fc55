//! Proves the candidates for one format right, and times them against each other.

use std::{rc::Rc, time::Duration};

use super::timing::seconds_per_call;
use crate::{
    check::{Checker, case::Rig, products::DeviceMatrix},
    error::Result,
    kernels::{method::Method, tuning::Choice},
    program::Combine,
};

/// A method must beat the default by more than noise does.
const MARGIN: f64 = 1.03;
/// So many words of a timed product are compared with the reference.
const SAMPLES: usize = 64;

pub struct Contest<'a> {
    pub rig: &'a mut Rig,
    pub matrix: Rc<DeviceMatrix>,
    /// For each method.
    pub duration: Duration,
}

impl Contest<'_> {
    /// The fastest for this class of row counts, and how many times as fast as the first that
    /// works, which is the default. Methods are taken from `methods` only as they are needed.
    pub fn run(
        &mut self,
        tokens: u32,
        methods: impl Iterator<Item = Method>,
    ) -> Result<Option<(Choice, f64)>> {
        let format = self.matrix.layout.format;
        let mut timed = Vec::new();
        for method in methods {
            if let Some(seconds) = self.time(method, tokens)? {
                let handicap = if timed.is_empty() { 1.0 } else { MARGIN };
                timed.push((method, seconds, handicap));
            }
        }
        let best = timed.iter().min_by(|a, b| (a.1 * a.2).total_cmp(&(b.1 * b.2)));
        Ok(best.map(|&(method, seconds, _)| (Choice { format, tokens, method }, timed[0].1 / seconds)))
    }

    /// Gives nothing for a method that is wrong or does not compile.
    fn time(&mut self, method: Method, tokens: u32) -> Result<Option<f64>> {
        let gpu = self.rig.commands.gpu.clone();
        let format = self.matrix.layout.format;
        let fallbacks = gpu.fallback_count();
        let mut checker = Checker { rig: self.rig, findings: Vec::new(), on_finding: &mut |_| {} };
        checker.products(format, false, &[method])?;
        let is_proved = checker.findings.iter().all(|finding| finding.passed);
        gpu.check()?;
        if gpu.fallback_count() > fallbacks {
            return Ok(None);
        }
        // The last class is mostly whole chunks of a prompt.
        let rows = if tokens == 64 { 256 } else { tokens };
        let case = self.matrix.product(self.rig, method, rows, Combine::Replace, false)?;
        if !is_proved || case.verify(self.rig, SAMPLES)? > 1.0 {
            tracing::warn!("{method} is wrong for {} on this driver, and is left out", format.name());
            return Ok(None);
        }
        let seconds = seconds_per_call(&mut self.rig.commands, self.duration, &case.record)?;
        self.rig.commands.release_buffers()?;
        Ok(Some(seconds))
    }
}
