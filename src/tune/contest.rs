//! Proves the candidates for one format right, and times them against each other.

use std::{rc::Rc, time::Duration};

use super::timing::{seconds_per_call, wake};
use crate::{
    backend::gpu::{
        Gpu,
        kernels::{method::Method, tuning::Choice},
    },
    check::{
        Checker,
        case::Harness,
        products::{DeviceMatrix, ProductCase},
    },
    error::Result,
};

/// A method must beat the default by more than noise does.
const MARGIN: f64 = 1.03;

pub struct Contest<'a> {
    pub harness: &'a mut Harness,
    pub gpu: &'a Gpu,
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
        let gpu = self.gpu;
        let format = self.matrix.layout.format;
        let fallbacks = gpu.fallback_count();
        let mut checker = Checker { harness: self.harness, findings: Vec::new(), on_finding: &mut |_| {} };
        checker.products(format, false, &[method])?;
        let is_proved = checker.findings.iter().all(|finding| finding.passed);
        gpu.check()?;
        if gpu.fallback_count() > fallbacks {
            return Ok(None);
        }
        // The last class is mostly whole chunks of a prompt.
        let rows = if tokens == 64 { 256 } else { tokens };
        let product = ProductCase::plain(rows, Some(method));
        if !is_proved
            || self.matrix.sample(self.harness)?.product(self.harness, product)?.verify(self.harness)? > 1.0
        {
            tracing::warn!("{method} is wrong for {} on this driver, and is left out", format.name());
            return Ok(None);
        }
        let case = self.matrix.product(self.harness, product)?;
        wake(self.harness)?;
        let seconds = seconds_per_call(&mut *self.harness.backend, self.duration, |backend, turn| {
            case.run(backend, turn)
        })?;
        self.harness.backend.release_buffers()?;
        Ok(Some(seconds))
    }
}
