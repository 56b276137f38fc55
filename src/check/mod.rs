//! Proves an adapter's kernels and upload paths right, against plain references on the CPU.

pub mod attention;
pub mod case;
pub mod products;
pub mod recurrent;
pub mod rowwise;
#[cfg(test)]
mod tests;
pub mod weights;

use serde::Serialize;

use self::{
    attention::AttentionCase,
    case::{Case, Rig},
    products::DeviceMatrix,
    weights::RandomMatrix,
};
use crate::{
    checkpoint::Format,
    error::{Error, Result},
    kernels::{method::Method, mix::Mix, tuning::Tuning},
    program::{AttentionShape, Combine, DeltaShape, Pairing},
    size::KIB,
    stream::{Trial, uploads},
};

/// Of a longer result, so many words are compared, picked at random.
const MOST_WORDS: usize = 12_000;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub passed: bool,
    /// The largest error, as a share of what is allowed.
    pub error: Option<f64>,
    pub fault: Option<String>,
}

/// Collects findings, and goes on after any failure but an interrupt.
pub struct Checker<'a> {
    pub rig: &'a mut Rig,
    pub findings: Vec<Finding>,
    pub on_finding: &'a mut dyn FnMut(&Finding),
}

impl Checker<'_> {
    pub fn note(&mut self, name: String, outcome: Result<f64>) -> Result<()> {
        let finding = match outcome {
            Err(error @ Error::Interrupted) => return Err(error),
            Err(error) => Finding { name, passed: false, error: None, fault: Some(error.to_string()) },
            Ok(error) => Finding { name, passed: error <= 1.0, error: Some(error), fault: None },
        };
        (self.on_finding)(&finding);
        self.findings.push(finding);
        Ok(())
    }

    fn case(&mut self, make: impl FnOnce(&mut Rig) -> Result<Case>) -> Result<()> {
        let case = make(self.rig)?;
        let outcome = case.verify(self.rig, MOST_WORDS);
        self.note(case.name, outcome)
    }

    /// Rows are whole loads or, if `awkward`, odd.
    pub fn products(&mut self, format: Format, awkward: bool, methods: &[Method]) -> Result<()> {
        // The tile starts inside a block, a nested block and, if it can, a byte.
        let (cols, block_size) = if awkward { (331, 128) } else { (1184, 64) };
        let matrix =
            DeviceMatrix::new(self.rig, RandomMatrix::new(format, 163, cols, block_size), 5..160, 1)?;
        self.case(|rig| matrix.dequantized(rig))?;
        for (turn, &method) in methods.iter().enumerate() {
            let combine = [Combine::Replace, Combine::Add, Combine::Gate][turn % 3];
            let tokens = (method.block().1 + 3).min(2 * method.block().1 - 1);
            let case = matrix.product(self.rig, method, tokens, combine, turn % 2 == 1)?;
            self.case(|_| Ok(Case { name: format!("{} {method}", case.name), ..case }))?;
            if method.is_half() {
                let case = matrix.product_of_outliers(self.rig, method, tokens, combine)?;
                self.case(|_| Ok(Case { name: format!("{} {method}, with outliers", case.name), ..case }))?;
            }
        }
        Ok(())
    }

    pub fn other_kernels(&mut self) -> Result<()> {
        for (groups, width, stride, combine) in
            [(1, 577, 577, Combine::Replace), (1, 5120, 5120, Combine::Add), (5, 24, 48, Combine::Gate)]
        {
            self.case(|rig| rowwise::norm(rig, 3, groups, width, stride, combine))?;
        }
        for (pairs, pairing) in [(18, Pairing::Halves), (5, Pairing::Halves), (9, Pairing::Adjacent)] {
            self.case(|rig| rowwise::rotary(rig, 3, 5, 36, pairs, pairing))?;
        }
        for (width, is_exact) in [(77, true), (1152, false)] {
            self.case(|rig| rowwise::layer_norm(rig, 3, width))?;
            self.case(|rig| rowwise::gelu(rig, 3, width, is_exact))?;
        }
        for mix in Mix::ALL {
            self.case(|rig| rowwise::mix_rows(rig, mix, 3, 77))?;
        }
        for width in [3, 49_153] {
            self.case(|rig| rowwise::logit_summary(rig, 2, width))?;
        }
        let shape =
            |heads, kv_heads, head_width, window| AttentionShape { heads, kv_heads, head_width, window };
        let plain = |shape, runs: &[(u32, u32)]| AttentionCase {
            shape,
            runs: runs.to_vec(),
            ..AttentionCase::default()
        };
        for case in [
            plain(shape(3, 3, 4, None), &[(0, 1)]),
            plain(shape(9, 3, 64, None), &[(0, 70)]),
            plain(shape(8, 1, 128, None), &[(1100, 1)]),
            plain(shape(22, 2, 100, Some(37)), &[(130, 9), (0, 3), (300, 1)]),
            AttentionCase { gated: true, buffers: 3, ..plain(shape(12, 2, 256, None), &[(70, 1), (333, 1)]) },
            AttentionCase { tree: true, ..plain(shape(6, 2, 32, None), &[(41, 100)]) },
            // Far enough to need several dispatches, and to show a driver's cap on loops.
            plain(shape(1, 1, 8, None), &[(20_000, 33)]),
        ] {
            self.case(|rig| case.build(rig))?;
        }
        for (key_heads, key_width, value_heads, value_width, taps) in [(1, 4, 1, 4, 2), (2, 128, 6, 72, 4)] {
            let shape = DeltaShape { key_heads, key_width, value_heads, value_width, taps };
            self.case(|rig| recurrent::delta_net(rig, shape, &[1, 19, 2], true))?;
        }
        Ok(())
    }

    /// `methods` gives those to prove for each format. Odd widths, being rare, get only those in use.
    pub fn everything(&mut self, methods: impl Fn(Format) -> Vec<Method>, tuning: &Tuning) -> Result<()> {
        for format in Format::ALL {
            self.products(format, false, &methods(format))?;
            self.products(format, true, &tuning.methods(format))?;
        }
        self.other_kernels()?;
        self.uploads()
    }

    pub fn uploads(&mut self) -> Result<()> {
        let parcels = Trial::noise(1300 * KIB, 11);
        for upload in uploads(&self.rig.commands.gpu) {
            let Rig { commands, courier, .. } = &mut *self.rig;
            let outcome = Trial::new(commands, upload, &parcels, 3)
                .and_then(|mut trial| trial.verify(commands, courier));
            self.note(format!("upload {}", upload.name()), outcome.map(|()| 0.0))?;
        }
        Ok(())
    }
}
