//! Measures the rates that the cost model needs, each once for a device and its driver.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::{Duration, Instant},
};

use super::timing::{seconds_per_call, wake};
use crate::{
    backend::{Device, Read, Upload, cpu::CpuDevice, gpu::GpuDevice},
    check::{
        attention::AttentionCase,
        case::Harness,
        products::{DeviceMatrix, ProductCase},
        rowwise,
        weights::random_matrix,
    },
    checkpoint::Caching,
    error::{Error, Result},
    model::Weights,
    plan::{
        AttentionRates, DiskRates, GpuRates, KernelRates, LinkRates, Plan, Planner, RATED_ROWS, Rates, Tier,
    },
    program::{AttentionShape, Combine},
    quant::Format,
    size::MIB,
    trace::Monitor,
    weights::{StreamOptions, Trial, measure_once, pinning_pays, read_rate},
};

const PROBE: Duration = Duration::from_millis(40);
/// More than a processor's caches hold.
const UNCACHED_BYTES: u64 = 256 * MIB;

/// One device, on which nothing is opened unless something has to be measured.
struct Subject {
    device: Arc<dyn Device>,
    interrupt: Arc<AtomicBool>,
    /// For the weights that it is timed on.
    room_bytes: u64,
    harness: Option<Harness>,
}

pub struct Survey {
    gpu: Option<Subject>,
    cpu: Subject,
}

impl Survey {
    /// `device` may be the CPU itself.
    pub fn new(
        device: &Arc<dyn Device>,
        cpu: &Arc<dyn Device>,
        budget_bytes: u64,
        interrupt: &Arc<AtomicBool>,
    ) -> Self {
        let subject = |device: &Arc<dyn Device>, room_bytes| Subject {
            device: device.clone(),
            interrupt: interrupt.clone(),
            room_bytes,
            harness: None,
        };
        // In steps, so that what was measured serves other budgets too.
        let room_bytes = (budget_bytes / 8).next_power_of_two().clamp(8 * MIB, UNCACHED_BYTES);
        Self {
            gpu: (!device.traits().is_cpu).then(|| subject(device, room_bytes)),
            cpu: subject(cpu, UNCACHED_BYTES),
        }
    }

    /// For each upload path that the settings allow and that works, or once for the CPU alone.
    pub fn rates_by_upload(
        &mut self,
        planner: &Planner,
        plan: &Plan,
        is_downloaded: bool,
    ) -> Result<Vec<Rates>> {
        let disk =
            if is_downloaded { disk_rates(&*self.cpu.device, planner, plan)? } else { DiskRates::ASSUMED };
        let mut choices = self.rates(&main_formats(&planner.weights), planner.settings.upload, disk)?;
        if let Some(Subject { device, interrupt, .. }) = &self.gpu {
            let links = choices.iter_mut().filter_map(|rates| Some(&mut rates.gpu.as_mut()?.link));
            for link in links.filter(|link| link.pinnable_bytes > 0) {
                let mut backend = device.clone().backend(Monitor::new(interrupt))?;
                if planner.settings.link_limit.is_some()
                    || !pinning_pays(&**device, &mut *backend, &plan.dense)?
                {
                    link.pinnable_bytes = 0;
                }
            }
        }
        Ok(choices)
    }

    /// Each format comes with the width of the rows to time it on.
    pub fn rates(
        &mut self,
        formats: &[(Format, u32)],
        upload: Option<Upload>,
        disk: DiskRates,
    ) -> Result<Vec<Rates>> {
        let alone = Rates {
            gpu: None,
            cpu: self.cpu.kernels(formats)?,
            ram_bytes_per_second: self.cpu.ram_rate()?,
            disk,
        };
        let Some(gpu) = &mut self.gpu else { return Ok(vec![alone]) };
        let kernels = gpu.kernels(formats)?;
        let hand_over_seconds = gpu.measure("hand-over".into(), hand_over_seconds)?;
        let is_software = gpu.device.info().software;
        let mut choices = Vec::new();
        for upload in upload.map_or_else(|| gpu.device.uploads(), |upload| vec![upload]) {
            let with = |link| GpuRates { kernels: kernels.clone(), link, hand_over_seconds, is_software };
            choices.extend(gpu.link(upload)?.map(|link| Rates { gpu: Some(with(link)), ..alone.clone() }));
        }
        if let (Some(upload), []) = (upload, &choices[..]) {
            let path = upload.name();
            return Err(Error::InvalidInput(format!(
                "this device cannot use --upload {path}; leave the flag out"
            )));
        }
        Ok(choices)
    }
}

impl Subject {
    fn measure<T>(&mut self, conditions: String, measure: impl FnOnce(&mut Harness) -> Result<T>) -> Result<T>
    where
        T: Clone + serde::Serialize + serde::de::DeserializeOwned,
    {
        let Self { device, interrupt, harness, .. } = self;
        // The first word names the file, whose entries are all of one type.
        let subject = format!("rates-{}", conditions.split(' ').next().unwrap_or_default());
        measure_once(&**device, &subject, conditions, || {
            let harness = match harness {
                Some(harness) => harness,
                None => {
                    announce(&device.info().name);
                    harness.insert(Harness::new(&apart_from_the_engine(device)?, interrupt)?)
                }
            };
            let outcome = measure(harness);
            harness.backend.release_buffers().and(outcome)
        })
    }

    fn kernels(&mut self, formats: &[(Format, u32)]) -> Result<KernelRates> {
        let room_bytes = self.room_bytes;
        let mut products = BTreeMap::new();
        for &(format, cols) in formats {
            let conditions = format!("products {} {cols} in {room_bytes}", format.name());
            products.insert(
                format,
                self.measure(conditions, |harness| product_rates(harness, format, cols, room_bytes))?,
            );
        }
        let attention = self.measure("attention".into(), attention_rates)?;
        Ok(KernelRates {
            products,
            attention,
            dispatch_seconds: self.measure("dispatch".into(), dispatch_seconds)?,
        })
    }

    fn ram_rate(&mut self) -> Result<f64> {
        self.measure("memory".into(), |harness| {
            let buffer = harness.allocate(UNCACHED_BYTES as u32 / 4)?;
            // Memory that was never written is one page of zeros.
            let ones = vec![1; MIB as usize];
            (0..UNCACHED_BYTES)
                .step_by(ones.len())
                .try_for_each(|offset| harness.backend.write(&buffer, offset, &ones))?;
            let kernels = CpuDevice::kernels_of(&*harness.device);
            let seconds = seconds_per_call(&mut *harness.backend, 2 * PROBE, |_, _| {
                kernels.inspect(|kernels| kernels.read_through(&[&buffer]));
                Ok(())
            })?;
            Ok(UNCACHED_BYTES as f64 / seconds)
        })
    }

    /// `None` if the path does not work.
    fn link(&mut self, upload: Upload) -> Result<Option<LinkRates>> {
        let bucket_bytes = (self.room_bytes / 8).min(8 * MIB);
        let conditions = format!("link {} {bucket_bytes}", upload.name());
        let link = self.measure(conditions, |harness| match link_rates(harness, upload, bucket_bytes) {
            Err(error) if upload != Upload::Ring && !matches!(error, Error::Interrupted) => {
                tracing::debug!("not using the {} upload path: {error}", upload.name());
                Ok(None)
            }
            outcome => outcome.map(Some),
        })?;
        let pinnable_bytes =
            if upload == Upload::Imported { self.device.ledger().pinnable_bytes() } else { 0 };
        Ok(link.map(|link| LinkRates { pinnable_bytes, ..link }))
    }
}

/// Once for each device, however many plans are made.
fn announce(name: &str) {
    static ANNOUNCED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if ANNOUNCED.lock().is_ok_and(|mut names| names.insert(name.into())) {
        tracing::info!("timing {name}, which should be idle; the result is kept");
    }
}

/// So that what a GPU is timed on counts in no run's figures.
fn apart_from_the_engine(device: &Arc<dyn Device>) -> Result<Arc<dyn Device>> {
    let Some(own) = GpuDevice::of(&**device) else { return Ok(device.clone()) };
    let spare = GpuDevice::on(own.gpu.open_another()?);
    spare.set_tuning((*own.tuning()).clone());
    Ok(spare)
}

/// Those with a twentieth of the weights or more.
fn main_formats(weights: &Weights) -> Vec<(Format, u32)> {
    let mut formats = BTreeMap::new();
    for matrix in weights.matrices.iter().chain(&weights.experts) {
        let (count, _) = formats.entry(matrix.format()).or_insert((0, matrix.cols));
        *count += u64::from(matrix.rows) * u64::from(matrix.cols);
    }
    let least = formats.values().map(|known| known.0).max().unwrap_or(0) / 20;
    formats
        .into_iter()
        .filter(|(_, known)| known.0 >= least)
        .map(|(format, known)| (format, known.1))
        .collect()
}

fn product_rates(
    harness: &mut Harness,
    format: Format,
    cols: u32,
    room_bytes: u64,
) -> Result<[f64; RATED_ROWS.len()]> {
    let tile_bytes =
        (room_bytes / 4).min(if harness.device.info().runs_on_cpu() { 4 * MIB } else { 16 * MIB });
    // The outputs of the most rows take no more than the weights.
    let rows = (tile_bytes / format.row_bytes(cols).max(1024)).next_multiple_of(256) as u32;
    let matrix =
        DeviceMatrix::new(harness, random_matrix(format, rows, cols, 64), 0..rows, room_bytes / tile_bytes)?;
    let mut rates = [0.0; RATED_ROWS.len()];
    for (rate, tokens) in rates.iter_mut().zip(RATED_ROWS) {
        let case = matrix.product(harness, ProductCase::plain(tokens, None))?;
        // This compiles the kernel.
        case.run(&mut *harness.backend, 0)?;
        wake(harness)?;
        let seconds =
            seconds_per_call(&mut *harness.backend, PROBE, |backend, turn| case.run(backend, turn))?;
        *rate = f64::from(rows) * f64::from(cols) * f64::from(tokens) / seconds;
    }
    Ok(rates)
}

fn attention_rates(harness: &mut Harness) -> Result<AttentionRates> {
    const SHAPE: AttentionShape = AttentionShape::new(16, 4, 128);
    // Of the keys and values that each row sees in each head.
    let mut values_a_second = |cached: u32, rows: u32| -> Result<f64> {
        let case = AttentionCase::new(SHAPE, &[(cached, rows)]).build(harness)?;
        case.run(&mut *harness.backend, 0)?;
        wake(harness)?;
        let seconds =
            seconds_per_call(&mut *harness.backend, PROBE, |backend, turn| case.run(backend, turn))?;
        Ok(f64::from(2 * SHAPE.head_width * rows * (cached + rows / 2)) / seconds)
    };
    Ok(AttentionRates {
        bytes_per_second: values_a_second(2048, 1)? * f64::from(2 * SHAPE.kv_heads),
        multiply_adds_per_second: values_a_second(256, 64)? * f64::from(SHAPE.heads),
    })
}

/// By the wall clock, since the host's share of a dispatch counts too.
fn dispatch_seconds(harness: &mut Harness) -> Result<f64> {
    const CALLS: usize = 100;
    let case = rowwise::norm(harness, 1, 4, 256, 256, Combine::Replace)?;
    wake(harness)?;
    let seconds = quickest(3, || {
        (0..CALLS).try_for_each(|turn| case.run(&mut *harness.backend, turn))?;
        harness.backend.finish()
    })?;
    Ok(seconds / CALLS as f64)
}

fn hand_over_seconds(harness: &mut Harness) -> Result<f64> {
    let row = harness.allocate(4096)?;
    let mut values = [0.0f32; 4096];
    quickest(16, || {
        harness.backend.write(&row, 0, bytemuck::cast_slice(&values))?;
        harness.backend.read(&mut [Read::items(&row, 0, &mut values)])
    })
}

fn quickest(rounds: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..rounds).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}

fn link_rates(harness: &mut Harness, upload: Upload, bucket_bytes: u64) -> Result<LinkRates> {
    let buckets = Trial::noise(bucket_bytes, 12);
    wake(harness)?;
    let backend = &mut *harness.backend;
    let bytes = buckets.total_bytes() as f64;
    let mut link =
        LinkRates { upload, bytes_per_second: 0.0, copied_bytes_per_second: 0.0, pinnable_bytes: 0 };
    for pins_tier in [false].into_iter().chain((upload == Upload::Imported).then_some(true)) {
        let options = StreamOptions { upload, pins_tier, ..StreamOptions::default() };
        let mut trial = Trial::with(backend, options, &buckets, 4)?;
        trial.verify(backend)?;
        for _ in 0..3 {
            let before = backend.monitor().trace.counts();
            link.bytes_per_second = link.bytes_per_second.max(bytes / trial.sweep(backend, |_, _| Ok(()))?);
            if !pins_tier {
                let copying = backend.monitor().trace.counts().since(&before).host_copy_seconds;
                link.copied_bytes_per_second = link.copied_bytes_per_second.max(bytes / copying.max(1e-6));
            }
        }
    }
    Ok(link)
}

/// Of the files that a plan reads in every pass.
fn disk_rates(cpu: &dyn Device, planner: &Planner, plan: &Plan) -> Result<DiskRates> {
    let layout = plan.layouts().max_by_key(|layout| layout.bytes_in(Tier::Disk)).unwrap_or(&plan.dense);
    let from_disk = (0..layout.tiers.len()).filter(|&bucket| layout.tiers[bucket] == Tier::Disk);
    let Some(first) = from_disk.clone().next() else { return Ok(DiskRates::ASSUMED) };
    let buckets = &layout.buckets;
    let path = buckets.tiles[buckets.buckets[first].tiles.start].layout.pieces[0].1.source.path();
    let caching = planner.settings.page_cache.caching(plan.layouts(), plan.spare_host_bytes).1;
    let is_cached = caching == Caching::Cached;
    let conditions =
        format!("{:?} {caching:?} {}", path.parent(), buckets.largest_bytes().next_power_of_two());
    measure_once(cpu, "rates-disk", conditions, || {
        // What will be read from the file cache is timed from there.
        let sample = from_disk.take(if is_cached {
            (96 * MIB).div_ceil(buckets.largest_bytes()) as usize
        } else {
            usize::MAX
        });
        if is_cached {
            read_rate(buckets, sample.clone(), caching, 6 * PROBE)?;
        }
        Ok(DiskRates { bytes_per_second: read_rate(buckets, sample, caching, 6 * PROBE)?, is_cached })
    })
}
