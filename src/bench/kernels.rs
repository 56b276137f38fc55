//! Times every kernel at real models' shapes, against what the adapter can do at most.

use crate::backend::cpu::CpuDevice;
use std::{rc::Rc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    backend::{
        Device,
        gpu::{
            GpuDevice,
            kernels::{choices::candidates, method::Method},
        },
        kernel::Mix,
    },
    check::{
        attention::AttentionCase,
        case::{Case, Harness},
        products::{DeviceMatrix, ProductCase},
        recurrent, rowwise,
        weights::random_matrix,
    },
    error::{Error, Result},
    program::{AttentionShape, Combine, DeltaShape, Pairing},
    quant::Format,
    size::MIB,
    tune::{seconds_per_call, wake},
};

pub const ROW_COUNTS: [u32; 4] = [1, 8, 64, 512];
/// Each kernel is first proved on at most so many rows, since the scalar back end is slow.
const PROVED_ROWS: u32 = 3;

#[derive(Clone, Copy, Serialize)]
pub struct Peaks {
    /// Bytes read plus bytes written. The CPU, whose kernels write next to nothing, only reads.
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
fn uncached_bytes(device: &dyn Device) -> u64 {
    if device.info().software { 96 * MIB } else { 384 * MIB }
}

/// Rows and columns. A CPU would take hours over the large models', so it gets SmolLM2's.
pub fn matrix_shapes(device: &dyn Device) -> &'static [(u32, u32)] {
    match device.info().runs_on_cpu() {
        true => &[(1536, 576), (2048, 2048)],
        // Qwen3-8B's attention, Qwen3.8-27B's up projection, Llama-3.1-70B's down projection.
        false => &[(4096, 4096), (17_408, 5120), (8192, 28_672)],
    }
}

/// As many of the rows as the largest tile holds, so often over that no cache keeps them.
pub fn uncached_matrix(
    harness: &mut Harness,
    format: Format,
    (rows, cols): (u32, u32),
) -> Result<Rc<DeviceMatrix>> {
    let cols = cols.next_multiple_of(format.col_step());
    let row_bytes = format.row_bytes(cols);
    let rows = rows.min((112 * MIB / row_bytes) as u32 / 64 * 64);
    let copies = uncached_bytes(&*harness.device).div_ceil(u64::from(rows) * row_bytes);
    DeviceMatrix::new(harness, random_matrix(format, rows, cols, 64), 0..rows, copies)
}

pub fn peaks(harness: &mut Harness, duration: Duration) -> Result<Peaks> {
    let bytes = uncached_bytes(&*harness.device) / 2;
    let source = harness.allocate(bytes as u32 / 4)?;
    let target = harness.allocate(bytes as u32 / 4)?;
    let small = harness.allocate(256)?;
    wake(harness)?;
    let cpu = CpuDevice::kernels_of(&*harness.device);
    if cpu.is_some() {
        // Memory that was never written is one page of zeros.
        harness.backend.copy(&source, 0..bytes, &target, 0);
        harness.backend.copy(&target, 0..bytes, &source, 0);
    }
    let copy = seconds_per_call(&mut *harness.backend, duration, |backend, _| match cpu {
        Some(kernels) => {
            kernels.read_through(&[&source, &target]);
            Ok(())
        }
        None => backend.upload(&source, 0..bytes, &target, 0),
    })?;
    let work = harness.backend.run_peak(&small, u64::MAX)?;
    let arithmetic = seconds_per_call(&mut *harness.backend, duration, |backend, _| {
        backend.run_peak(&small, u64::MAX).map(drop)
    })?;
    harness.backend.release_buffers()?;
    Ok(Peaks {
        copy_gb_per_second: 2.0 * bytes as f64 / copy / 1e9,
        gflops: 2.0 * work as f64 / arithmetic / 1e9,
    })
}

/// Proves a small case like it, and then times it.
fn time(harness: &mut Harness, small: &Case, case: &Case, duration: Duration) -> Result<Timing> {
    let name = case.name.clone();
    let method = case.method.map(|method| method.to_string());
    if small.verify(harness)? > 1.0 {
        return Err(Error::Device(format!("{name} {} gave a wrong result", method.unwrap_or_default())));
    }
    case.run(&mut *harness.backend, 0)?;
    wake(harness)?;
    let seconds = seconds_per_call(&mut *harness.backend, duration, |backend, turn| case.run(backend, turn))?;
    harness.backend.release_buffers()?;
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
    pub harness: Harness,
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

    /// `make` is given a count of rows.
    fn case(
        &mut self,
        kernel: &str,
        rows: u32,
        make: impl Fn(&mut Harness, u32) -> Result<Case>,
    ) -> Result<()> {
        if self.wants(&[kernel]) {
            let small = make(&mut self.harness, rows.min(PROVED_ROWS))?;
            let case = make(&mut self.harness, rows)?;
            (self.on_timing)(time(&mut self.harness, &small, &case, self.duration)?);
        }
        Ok(())
    }

    pub fn run(&mut self) -> Result<()> {
        let device = self.harness.device.clone();
        for format in Format::all() {
            for &shape in matrix_shapes(&*device) {
                self.matrix(&*device, format, shape)?;
            }
        }
        // Qwen3.8-27B's, or SmolLM2-360M's with a DeltaNet in proportion.
        let (hidden, vocabulary, [heads, kv_heads, head_width], value_heads, cached) =
            match device.info().runs_on_cpu() {
                true => (960, 49_152, [15, 5, 64], 6, [256, 2048]),
                false => (5120, 248_320, [24, 4, 256], 48, [512, 16_384]),
            };
        let shape = AttentionShape::new(heads, kv_heads, head_width);
        let delta = DeltaShape {
            key_heads: value_heads / 3,
            key_width: 128,
            value_heads,
            value_width: 128,
            taps: 4,
            is_tiled: false,
        };
        for rows in self.row_counts.clone() {
            self.case("rms-norm", rows, |harness, rows| {
                rowwise::norm(harness, rows, 1, hidden, hidden, Combine::Replace)
            })?;
            self.case("layer-norm", rows, |harness, rows| rowwise::layer_norm(harness, rows, 1152))?;
            self.case("gelu", rows, |harness, rows| rowwise::gelu(harness, rows, 4304, false))?;
            self.case("mix-rows", rows, |harness, rows| {
                rowwise::mix_rows(harness, Mix::Scatter, rows, hidden)
            })?;
            self.case("rotary", rows, |harness, rows| {
                rowwise::rotary(harness, rows, heads, head_width, 32, Pairing::Halves)
            })?;
            for cached in cached {
                self.case("attention", rows, |harness, rows| {
                    AttentionCase::new(shape, &[(cached, rows)]).build(harness)
                })?;
            }
            self.case("delta-net", rows, |harness, rows| {
                recurrent::delta_net(harness, delta, &[rows], false)
            })?;
            // More rows of logits than this would pass the smallest binding limit.
            self.case("logit-summary", rows, |harness, rows| {
                rowwise::logit_summary(harness, rows.min(128), vocabulary)
            })?;
        }
        Ok(())
    }

    fn methods(&self, device: &dyn Device, format: Format, rows: u32) -> Vec<Option<Method>> {
        match GpuDevice::of(device) {
            Some(device) if self.variants => {
                candidates(&device.gpu.capabilities, format, rows).into_iter().map(Some).collect()
            }
            Some(device) => vec![Some(device.tuning().method(format, rows))],
            None => vec![None],
        }
    }

    fn matrix(&mut self, device: &dyn Device, format: Format, shape: (u32, u32)) -> Result<()> {
        let cols = shape.1.to_string();
        if self.wants(&["product", format.name(), &cols]) {
            let matrix = uncached_matrix(&mut self.harness, format, shape)?;
            for rows in self.row_counts.clone() {
                for method in self.methods(device, format, rows) {
                    let product = ProductCase::plain(rows, method);
                    let small = matrix.sample(&mut self.harness)?.product(&mut self.harness, product)?;
                    let case = matrix.product(&mut self.harness, product)?;
                    (self.on_timing)(time(&mut self.harness, &small, &case, self.duration)?);
                }
            }
        }
        if matches!(format, Format::Nf4 | Format::Nf4Nested)
            && shape == matrix_shapes(device)[0]
            && self.wants(&["dequantize", format.name(), &cols])
        {
            let matrix = uncached_matrix(&mut self.harness, format, shape)?;
            let small = matrix.sample(&mut self.harness)?.dequantized(&mut self.harness)?;
            let case = matrix.dequantized(&mut self.harness)?;
            (self.on_timing)(time(&mut self.harness, &small, &case, self.duration)?);
        }
        Ok(())
    }
}
