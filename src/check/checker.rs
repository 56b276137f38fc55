//! The list of cases that prove a device.

use serde::Serialize;

use super::{
    attention::AttentionCase,
    case::{Case, Harness},
    products::{DeviceMatrix, ProductCase},
    recurrent, rowwise,
    weights::{extreme_matrix, random_matrix},
};
use crate::{
    backend::{
        Precision,
        cpu::{CpuDevice, Level},
        gpu::{
            GpuDevice,
            kernels::{choices::all_candidates, method::Method},
        },
        kernel::Mix,
        tables::CacheType,
    },
    error::{Error, Result},
    program::{
        AttentionShape, Columns, Combine, ConvolutionShape, DeltaShape, Function, Gating, IndexShape,
        Mapping, Pairing,
    },
    quant::Format,
    size::KIB,
    weights::Trial,
};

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
    pub harness: &'a mut Harness,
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
        self.add(finding);
        Ok(())
    }

    fn add(&mut self, finding: Finding) {
        (self.on_finding)(&finding);
        self.findings.push(finding);
    }

    fn case(&mut self, make: impl FnOnce(&mut Harness) -> Result<Case>) -> Result<()> {
        let case = make(self.harness)?;
        let outcome = case.verify(self.harness);
        self.note(case.method.map_or(case.name.clone(), |method| format!("{} {method}", case.name)), outcome)
    }

    /// Rows are whole loads or, if `awkward`, odd.
    pub fn products(&mut self, format: Format, awkward: bool, methods: &[Method]) -> Result<()> {
        // The tile starts inside a block, a nested block and, if it can, a byte.
        let (cols, block_size) = if awkward { (331, 128) } else { (1184, 64) };
        let cols = u32::next_multiple_of(cols, format.col_step());
        let matrix =
            DeviceMatrix::new(self.harness, random_matrix(format, 163, cols, block_size), 5..160, 1)?;
        self.case(|harness| matrix.dequantized(harness))?;
        for (turn, &method) in methods.iter().enumerate() {
            let combine = [Combine::Replace, Combine::Add, Combine::Gate][turn % 3];
            let tokens = (method.block().1 + 3).min(2 * method.block().1 - 1);
            let plain = ProductCase { combine, ..ProductCase::plain(tokens, Some(method)) };
            self.case(|harness| matrix.product(harness, ProductCase { biased: turn % 2 == 1, ..plain }))?;
            if method.is_half() {
                let case = matrix.product(self.harness, ProductCase { has_outliers: true, ..plain })?;
                self.case(|_| Ok(Case { name: format!("{} with outliers,", case.name), ..case }))?;
            }
            if tokens == 1 && turn == 0 {
                self.case(|harness| matrix.routed(harness, Some(method)))?;
            }
        }
        Ok(())
    }

    /// A count of tokens for each way to deal them out, on rows that end within a strip or a group.
    fn products_on_cpu(&mut self, format: Format) -> Result<()> {
        let shapes = [(576u32, 64), (288, 32), (331, 128)]
            .map(|(cols, block)| (cols.next_multiple_of(format.col_step()), block));
        let shapes = &shapes[..if format.col_step() == 1 { 3 } else { 1 }];
        for &(cols, block_size) in shapes {
            let matrix =
                DeviceMatrix::new(self.harness, random_matrix(format, 71, cols, block_size), 5..70, 1)?;
            for (turn, tokens) in [1, 2, 3, 7, 13, 49].into_iter().enumerate() {
                let combine = [Combine::Replace, Combine::Add, Combine::Gate][turn % 3];
                let case = ProductCase { combine, biased: turn % 2 == 0, ..ProductCase::plain(tokens, None) };
                self.case(|harness| matrix.product(harness, case))?;
            }
        }
        let extreme = extreme_matrix(format, 512);
        let matrix = DeviceMatrix::new(self.harness, extreme.clone(), 0..extreme.rows, 1)?;
        for tokens in [1, 49] {
            let case = matrix.product(
                self.harness,
                ProductCase { is_saturating: true, ..ProductCase::plain(tokens, None) },
            )?;
            self.case(|_| Ok(Case { name: format!("{}, saturating", case.name), ..case }))?;
        }
        Ok(())
    }

    /// Everything again, at each level that the CPU has and in both precisions.
    pub fn every_level(&mut self) -> Result<()> {
        for level in Level::available() {
            for precision in [Precision::Exact, Precision::Fast] {
                let device = CpuDevice::at_level(level, 3, precision)?;
                let harness = &mut Harness::new(&device, &self.harness.backend.monitor().interrupt)?;
                let mut inner = Checker { harness, findings: Vec::new(), on_finding: &mut |_| {} };
                Format::all().try_for_each(|format| inner.format(format, false))?;
                if precision == Precision::Exact {
                    inner.other_kernels()?;
                }
                for finding in inner.findings {
                    let name = format!("{} {precision:?}: ", level.name()).to_lowercase() + &finding.name;
                    self.add(Finding { name, ..finding });
                }
            }
        }
        Ok(())
    }

    pub fn other_kernels(&mut self) -> Result<()> {
        for (groups, width, stride, combine) in [
            (1, 577, 577, Combine::Replace),
            (1, 5120, 5120, Combine::Add),
            (5, 24, 48, Combine::Gate),
            (2, 40, 40, Combine::Multiply),
        ] {
            self.case(|harness| rowwise::norm(harness, 3, groups, width, stride, combine))?;
        }
        for (pairs, pairing) in [(18, Pairing::Halves), (5, Pairing::Halves), (9, Pairing::Adjacent)] {
            self.case(|harness| rowwise::rotary(harness, 3, 5, 36, pairs, pairing))?;
        }
        for (width, is_exact) in [(77, true), (1152, false)] {
            self.case(|harness| rowwise::layer_norm(harness, 3, width))?;
            self.case(|harness| rowwise::gelu(harness, 3, width, is_exact))?;
        }
        for mix in [Mix::Gather, Mix::Scatter, Mix::Gated, Mix::Sum { chosen: 3 }] {
            self.case(|harness| rowwise::mix_rows(harness, mix, 3, 77))?;
        }
        let grouped = Gating { is_sigmoid: true, renormalize: true, scale: 1.5, groups: 8, chosen_groups: 3 };
        let ungrouped = Gating { is_sigmoid: true, ..Gating::softmax(false) };
        for (experts, chosen, gating) in [
            (3, 3, Gating::softmax(false)),
            (130, 8, Gating::softmax(true)),
            (512, 10, Gating::softmax(false)),
            (136, 8, grouped),
            (384, 8, ungrouped),
        ] {
            self.case(|harness| rowwise::route(harness, 5, experts, chosen, gating))?;
        }
        self.mappings()?;
        self.grouped_products()?;
        let shape = ConvolutionShape { channels: 77, taps: 4, dilation: 3 };
        self.case(|harness| recurrent::convolution(harness, shape, &[1, 19, 2]))?;
        for width in [3, 49_153] {
            self.case(|harness| rowwise::logit_summary(harness, 2, width))?;
        }
        attention_cases().iter().try_for_each(|case| self.case(|harness| case.build(harness)))?;
        for (key_heads, key_width, value_heads, value_width, taps) in
            [(1, 4, 1, 4, 2), (2, 128, 6, 72, 4), (3, 8, 6, 20, 3)]
        {
            let shape =
                DeltaShape { key_heads, key_width, value_heads, value_width, taps, is_tiled: key_heads == 3 };
            self.case(|harness| recurrent::delta_net(harness, shape, &[1, 19, 2], true))?;
        }
        Ok(())
    }

    fn mappings(&mut self) -> Result<()> {
        let alternate = Columns { first: 3, group_stride: 61, stride: 2 };
        for combine in Combine::ALL {
            self.case(|harness| {
                rowwise::map(harness, Mapping::gather(3, 29, alternate).combined(combine), false)
            })?;
        }
        for function in [Function::Silu, Function::Sigmoid, Function::Tanh, Function::SigmoidOfRoot] {
            self.case(|harness| {
                rowwise::map(harness, Mapping::copy(77).through(0.3, function).scaled(2.0), true)
            })?;
        }
        let sum = Mapping { terms: 4, term_stride: 50, ..Mapping::scatter(2, 19, alternate) };
        [sum, Mapping::scale_groups(4, 33)]
            .into_iter()
            .try_for_each(|mapping| self.case(|harness| rowwise::map(harness, mapping, false)))
    }

    /// The tile starts and ends inside a group.
    fn grouped_products(&mut self) -> Result<()> {
        let matrix =
            DeviceMatrix::new(self.harness, random_matrix(Format::Bf16, 5 * 70, 96, 64), 75..333, 1)?;
        for tokens in [1, 19] {
            let case = matrix
                .product(self.harness, ProductCase { groups: 5, ..ProductCase::plain(tokens, None) })?;
            self.case(|_| Ok(Case { name: format!("grouped {}", case.name), ..case }))?;
        }
        Ok(())
    }

    /// With `all`, also the methods that tuning could choose. Odd widths, being rare, get only those in use.
    pub fn format(&mut self, format: Format, all: bool) -> Result<()> {
        let device = self.harness.device.clone();
        let Some(device) = GpuDevice::of(&*device) else { return self.products_on_cpu(format) };
        let tuning = device.tuning();
        // The block types share all but their decoders, which a vector and a tile prove.
        let in_use = match format {
            Format::Block(_) => vec![tuning.method(format, 1), tuning.method(format, 16)],
            _ => tuning.methods(format),
        };
        let methods = if all { all_candidates(&device.gpu.capabilities, format) } else { in_use.clone() };
        self.products(format, false, &methods)?;
        if format.col_step() == 1 { self.products(format, true, &in_use) } else { Ok(()) }
    }

    pub fn everything(&mut self, formats: &[Format], all: bool) -> Result<()> {
        if all && self.harness.device.traits().is_cpu {
            return self.every_level();
        }
        formats.iter().copied().try_for_each(|format| self.format(format, all))?;
        self.other_kernels()?;
        self.uploads()
    }

    pub fn uploads(&mut self) -> Result<()> {
        let buckets = Trial::noise(1300 * KIB, 11);
        for upload in self.harness.device.uploads() {
            let backend = &mut *self.harness.backend;
            let outcome =
                Trial::new(backend, upload, &buckets, 3).and_then(|mut trial| trial.verify(backend));
            self.note(format!("upload {}", upload.name()), outcome.map(|()| 0.0))?;
        }
        Ok(())
    }
}

fn attention_cases() -> Vec<AttentionCase> {
    let case = |heads, kv_heads, head_width, window, runs: &[(u32, u32)]| {
        AttentionCase::new(
            AttentionShape { window, ..AttentionShape::new(heads, kv_heads, head_width) },
            runs,
        )
    };
    let latent = |heads, head_width, width| AttentionShape {
        latent_width: Some(width),
        ..AttentionShape::new(heads, 1, head_width)
    };
    let index = Some(IndexShape { heads: 3, width: 40, group: 4, chosen_groups: 9 });
    let indexed = AttentionShape { index, ..AttentionShape::new(2, 1, 32) };
    vec![
        case(3, 3, 4, None, &[(0, 1)]),
        AttentionCase { has_sinks: true, ..case(9, 3, 64, None, &[(0, 70)]) },
        case(4, 2, 512, None, &[(70, 5)]),
        AttentionCase::new(latent(4, 576, 512), &[(300, 1)]),
        AttentionCase { cache_type: CacheType::Q8, ..AttentionCase::new(latent(3, 44, 36), &[(9, 6)]) },
        AttentionCase { segments: 2, ..AttentionCase::new(indexed, &[(25, 20), (0, 3)]) },
        AttentionCase { cache_type: CacheType::Q8, ..AttentionCase::new(indexed, &[(1300, 1)]) },
        case(8, 1, 128, None, &[(1100, 1)]),
        case(22, 2, 100, Some(37), &[(130, 9), (0, 3), (300, 1)]),
        AttentionCase { gated: true, segments: 3, ..case(12, 2, 256, None, &[(70, 1), (333, 1)]) },
        AttentionCase { tree: true, ..case(6, 2, 32, None, &[(41, 100)]) },
        AttentionCase {
            cache_type: CacheType::Q8,
            segments: 2,
            ..case(6, 2, 100, Some(150), &[(400, 5), (9, 1)])
        },
        // Far enough to need several dispatches, and to show a driver's cap on loops.
        case(1, 1, 8, None, &[(20_000, 33)]),
    ]
}
