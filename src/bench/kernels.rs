//! Times every kernel at real models' shapes, against what the adapter can do at most.

use std::{rc::Rc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    check::{
        attention::AttentionCase,
        case::{Case, Rig},
        products::DeviceMatrix,
        recurrent, rowwise,
        weights::RandomMatrix,
    },
    checkpoint::Format,
    error::{Error, Result},
    gpu::Gpu,
    kernels::{choices::candidates, method::Method, mix::Mix, peak, tuning::Tuning},
    program::{AttentionShape, Combine, DeltaShape, Pairing},
    size::MIB,
    tune::seconds_per_call,
};

pub const ROW_COUNTS: [u32; 4] = [1, 8, 64, 512];
/// So many words of each result are compared with the reference before it is timed.
const SAMPLES: usize = 64;

#[derive(Clone, Copy, Serialize)]
pub struct Peaks {
    /// Bytes read plus bytes written.
    pub copy_gb_per_second: f64,
    pub gflops: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Timing {
    pub name: String,
    pub method: Option<String>,
    pub microseconds: f64,
    pub gb_per_second: f64,
    pub gflops: f64,
}

/// More than any cache of this kind of adapter holds.
fn uncached_bytes(gpu: &Gpu) -> u64 {
    if gpu.capabilities.is_software() { 96 * MIB } else { 384 * MIB }
}

/// Rows and columns. A CPU would take hours over the large models', so it gets SmolLM2's.
pub fn matrix_shapes(gpu: &Gpu) -> &'static [(u32, u32)] {
    match gpu.capabilities.is_software() {
        true => &[(1536, 576), (2048, 2048)],
        // Qwen3-8B's attention, Qwen3.8-27B's up projection, Llama-3.1-70B's down projection.
        false => &[(4096, 4096), (17_408, 5120), (8192, 28_672)],
    }
}

/// As many of the rows as the largest tile holds, so often over that no cache keeps them.
pub fn uncached_matrix(rig: &mut Rig, format: Format, (rows, cols): (u32, u32)) -> Result<Rc<DeviceMatrix>> {
    let row_bytes = u64::from(cols * format.bits() / 8);
    let rows = rows.min((112 * MIB / row_bytes) as u32 / 64 * 64);
    let copies = uncached_bytes(&rig.commands.gpu).div_ceil(u64::from(rows) * row_bytes);
    DeviceMatrix::new(rig, RandomMatrix::new(format, rows, cols, 64), 0..rows, copies)
}

pub fn peaks(rig: &mut Rig, duration: Duration) -> Result<Peaks> {
    let bytes = uncached_bytes(&rig.commands.gpu) / 2;
    let source = rig.empty(bytes as u32 / 4)?;
    let target = rig.empty(bytes as u32 / 4)?;
    let small = rig.empty(256)?;
    let copy = seconds_per_call(&mut rig.commands, duration, |commands, _| {
        commands.upload(&source, 0..bytes, &target, 0)
    })?;
    let work = peak::multiply_adds(&mut rig.commands, &small)?;
    let arithmetic = seconds_per_call(&mut rig.commands, duration, |commands, _| {
        peak::multiply_adds(commands, &small).map(drop)
    })?;
    rig.commands.release_buffers()?;
    Ok(Peaks {
        copy_gb_per_second: 2.0 * bytes as f64 / copy / 1e9,
        gflops: 2.0 * work as f64 / arithmetic / 1e9,
    })
}

/// Checks the result, then times it.
pub fn time(rig: &mut Rig, case: &Case, method: Option<Method>, duration: Duration) -> Result<Timing> {
    let name = case.name.clone();
    let method = method.map(|method| method.to_string());
    if case.verify(rig, SAMPLES)? > 1.0 {
        return Err(Error::Device(format!("{name} {} gave a wrong result", method.unwrap_or_default())));
    }
    let seconds = seconds_per_call(&mut rig.commands, duration, &case.record)?;
    rig.commands.release_buffers()?;
    let per_second = |count: u64| count as f64 / seconds / 1e9;
    Ok(Timing {
        name,
        method,
        microseconds: seconds * 1e6,
        gb_per_second: per_second(case.bytes),
        gflops: per_second(case.flops),
    })
}

pub struct KernelBench<'a> {
    pub rig: Rig,
    pub tuning: &'a Tuning,
    /// Only kernels whose names hold all of these words.
    pub filter: Vec<String>,
    pub row_counts: Vec<u32>,
    /// Every candidate method, and not just the one in use.
    pub variants: bool,
    pub duration: Duration,
    pub on_timing: &'a mut dyn FnMut(Timing),
}

impl KernelBench<'_> {
    fn wants(&self, words: &[&str]) -> bool {
        self.filter.iter().all(|wanted| words.contains(&wanted.as_str()))
    }

    fn case(&mut self, kernel: &str, make: impl FnOnce(&mut Rig) -> Result<Case>) -> Result<()> {
        if self.wants(&[kernel]) {
            let case = make(&mut self.rig)?;
            (self.on_timing)(time(&mut self.rig, &case, None, self.duration)?);
        }
        Ok(())
    }

    pub fn run(&mut self) -> Result<()> {
        let gpu = self.rig.commands.gpu.clone();
        for format in Format::ALL {
            for &shape in matrix_shapes(&gpu) {
                self.matrix(&gpu, format, shape)?;
            }
        }
        // Qwen3.8-27B's, or SmolLM2-360M's with a DeltaNet in proportion.
        let (hidden, vocabulary, [heads, kv_heads, head_width], value_heads, cached) =
            match gpu.capabilities.is_software() {
                true => (960, 49_152, [15, 5, 64], 6, [256, 2048]),
                false => (5120, 248_320, [24, 4, 256], 48, [512, 16_384]),
            };
        let shape = AttentionShape { heads, kv_heads, head_width, window: None };
        let delta =
            DeltaShape { key_heads: value_heads / 3, key_width: 128, value_heads, value_width: 128, taps: 4 };
        for rows in self.row_counts.clone() {
            self.case("rms-norm", |rig| rowwise::norm(rig, rows, 1, hidden, hidden, Combine::Replace))?;
            self.case("layer-norm", |rig| rowwise::layer_norm(rig, rows, 1152))?;
            self.case("gelu", |rig| rowwise::gelu(rig, rows, 4304, false))?;
            self.case("mix-rows", |rig| rowwise::mix_rows(rig, Mix::Scatter, rows, hidden))?;
            self.case("rotary", |rig| rowwise::rotary(rig, rows, heads, head_width, 32, Pairing::Halves))?;
            for cached in cached {
                self.case("attention", |rig| {
                    AttentionCase { shape, runs: vec![(cached, rows)], ..AttentionCase::default() }.build(rig)
                })?;
            }
            self.case("delta-net", |rig| recurrent::delta_net(rig, delta, &[rows], false))?;
            // More rows of logits than this would pass the smallest binding limit.
            self.case("logit-summary", |rig| rowwise::logit_summary(rig, rows.min(128), vocabulary))?;
        }
        Ok(())
    }

    fn matrix(&mut self, gpu: &Gpu, format: Format, shape: (u32, u32)) -> Result<()> {
        let cols = shape.1.to_string();
        if self.wants(&["product", format.name(), &cols]) {
            let matrix = uncached_matrix(&mut self.rig, format, shape)?;
            for rows in self.row_counts.clone() {
                let methods = if self.variants {
                    candidates(&gpu.capabilities, format, rows)
                } else {
                    vec![self.tuning.method(format, rows)]
                };
                for method in methods {
                    let case = matrix.product(&mut self.rig, method, rows, Combine::Replace, false)?;
                    (self.on_timing)(time(&mut self.rig, &case, Some(method), self.duration)?);
                }
            }
        }
        if format.bits() == 4
            && shape == matrix_shapes(gpu)[0]
            && self.wants(&["dequantize", format.name(), &cols])
        {
            let case = uncached_matrix(&mut self.rig, format, shape)?.dequantized(&mut self.rig)?;
            (self.on_timing)(time(&mut self.rig, &case, None, self.duration)?);
        }
        Ok(())
    }
}
