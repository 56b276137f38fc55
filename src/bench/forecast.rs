//! Predicts a plan's decoding speed from a moment's measurement of each pipe.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Serialize;

use crate::{
    backend::Upload,
    check::{
        case::Harness,
        products::{DeviceMatrix, ProductCase},
        weights::random_matrix,
    },
    checkpoint::Caching,
    error::Result,
    plan::{Plan, Planner, Tier},
    program::{Combine, Op},
    quant::Format,
    size::MIB,
    tune::seconds_per_call,
    weights::{Trial, choose_upload, read_rate},
};

/// For weights that are not downloaded yet: a middling NVMe drive.
pub const ASSUMED_DISK_RATE: f64 = 3e9;
const PROBE: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pipe {
    Disk,
    Link,
    Gpu,
    Cpu,
}

#[derive(Serialize)]
pub struct Forecast {
    pub predicted_tokens_per_second: f64,
    pub bottleneck: Pipe,
    /// What each pipe takes of a decoding pass.
    pub disk_seconds: f64,
    pub link_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    pub disk_rate_assumed: bool,
    pub upload: Upload,
}

pub fn forecast(harness: &mut Harness, planner: &Planner, plan: &Plan, downloaded: bool) -> Result<Forecast> {
    let layout = plan.streamed_layout().unwrap_or(&plan.dense);
    let settings = &planner.settings;
    // Experts are taken to be chosen evenly, which is the worst case for their cache.
    let bytes_in = |tier, expert_share| plan.bytes_in(tier, expert_share) as f64;
    let [ram_bytes, disk_bytes] =
        [Tier::Ram, Tier::Disk].map(|tier| bytes_in(tier, planner.program.expert_share()));
    let kernel_seconds = kernel_seconds(harness, planner, plan)?;
    let mut upload = Upload::Ring;
    let mut link_rate = f64::INFINITY;
    let mut copy_seconds = 0.0;
    if plan.streams() {
        let backend = &mut *harness.backend;
        upload = settings.upload.map_or_else(|| choose_upload(&*harness.device, backend, layout), Ok)?;
        let buckets = Trial::noise(layout.buckets.largest_bytes().min(8 * MIB), 12);
        let mut trial = Trial::new(backend, upload, &buckets, layout.lookahead)?;
        backend.finish()?;
        link_rate = buckets.total_bytes() as f64 / trial.sweep(backend, |_, _| Ok(()))?;
        // A copy on the GPU's one queue takes its time from the kernels.
        copy_seconds = if upload == Upload::Mapped { 0.0 } else { (ram_bytes + disk_bytes) / link_rate };
    }
    let caching = settings.page_cache.caching(plan.layouts(), plan.spare_host_bytes).1;
    let lookahead = layout.lookahead;
    let layout = plan.layouts().max_by_key(|layout| layout.bytes_in(Tier::Disk)).unwrap_or(layout);
    let from_disk = (0..layout.tiers.len()).filter(|&bucket| layout.tiers[bucket] == Tier::Disk);
    let free_rate = if disk_bytes > 0.0 && downloaded {
        // What will be read from the file cache is timed from there.
        let sample = from_disk.take(if caching == Caching::Cached {
            (96 * MIB).div_ceil(layout.buckets.largest_bytes()) as usize
        } else {
            usize::MAX
        });
        if caching == Caching::Cached {
            read_rate(&layout.buckets, sample.clone(), caching, 2 * PROBE)?;
        }
        read_rate(&layout.buckets, sample, caching, 2 * PROBE)?
    } else {
        ASSUMED_DISK_RATE
    };
    let disk_seconds =
        disk_bytes / free_rate.min(settings.read_limit.map_or(f64::INFINITY, |limit| limit as f64));
    let is_cpu = planner.machine.is_cpu;
    let link_seconds = if is_cpu { 0.0 } else { (ram_bytes + disk_bytes) / link_rate };

    let mut seconds = if settings.no_prefetch || lookahead < 2 {
        disk_seconds + copy_seconds.max(ram_bytes / link_rate) + kernel_seconds
    } else {
        disk_seconds.max(link_seconds).max(kernel_seconds + copy_seconds)
    };
    if !plan.experts.tiers.is_empty() {
        // An expert cannot be fetched before its router has run.
        let share = |all: f64, tier| 1.0 - bytes_in(tier, 0.0) / all.max(1.0);
        let link_share =
            share(ram_bytes + disk_bytes, Tier::Ram) + share(ram_bytes + disk_bytes, Tier::Disk) - 1.0;
        let fetching = (disk_seconds * share(disk_bytes, Tier::Disk)).max(link_seconds * link_share);
        seconds = seconds.max(kernel_seconds + fetching);
    }
    if harness.device.info().runs_on_cpu() {
        // The same cores copy and compute. A direct read's wait costs them nothing, but its copy does.
        let reading = if caching == Caching::Cached && downloaded {
            disk_bytes / free_rate
        } else {
            disk_bytes / link_rate
        };
        seconds = seconds.max(kernel_seconds + reading + copy_seconds.max(ram_bytes / link_rate));
    }
    let pipes = [
        (Pipe::Disk, disk_seconds),
        (Pipe::Link, link_seconds),
        (if is_cpu { Pipe::Cpu } else { Pipe::Gpu }, kernel_seconds),
    ];
    Ok(Forecast {
        predicted_tokens_per_second: 1.0 / seconds,
        bottleneck: pipes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Pipe::Gpu, |pipe| pipe.0),
        disk_seconds,
        link_seconds,
        gpu_seconds: if is_cpu { 0.0 } else { kernel_seconds },
        cpu_seconds: if is_cpu { kernel_seconds } else { 0.0 },
        disk_rate_assumed: disk_bytes > 0.0 && !downloaded,
        upload,
    })
}

/// One row through every matrix, at the rate of the largest of each format, and a fixed cost for
/// each dispatch.
fn kernel_seconds(harness: &mut Harness, planner: &Planner, plan: &Plan) -> Result<f64> {
    let mut by_format: BTreeMap<Format, Vec<_>> = BTreeMap::new();
    let experts = planner.weights.experts.iter().map(|matrix| (matrix, planner.program.expert_share()));
    for (matrix, share) in planner.weights.matrices.iter().map(|matrix| (matrix, 1.0)).chain(experts) {
        by_format.entry(matrix.format()).or_default().push((matrix, share));
    }
    let mut seconds = 0.0;
    let mut dispatch_seconds = 0.0;
    for (format, matrices) in by_format {
        let weights: f64 = matrices
            .iter()
            .map(|(matrix, share)| f64::from(matrix.rows) * f64::from(matrix.cols) * share)
            .sum();
        let cols = matrices[0].0.cols;
        let (tile_bytes, copies) = if harness.device.info().software { (4 * MIB, 12) } else { (16 * MIB, 8) };
        let rows = ((tile_bytes / format.row_bytes(cols).max(1)) as u32).next_multiple_of(256).min(16_384);
        let mut time = |rows, copies, duration| {
            let matrix = DeviceMatrix::new(harness, random_matrix(format, rows, cols, 64), 0..rows, copies)?;
            let case = matrix.product(harness, ProductCase::plain(1, None))?;
            case.run(&mut *harness.backend, 0)?;
            seconds_per_call(&mut *harness.backend, duration, |backend, turn| case.run(backend, turn))
        };
        seconds += time(rows, copies, PROBE)? * weights / (f64::from(rows) * f64::from(cols));
        if dispatch_seconds == 0.0 {
            dispatch_seconds = small_dispatch_seconds(harness)?;
        }
    }
    let ops = planner.program.ops();
    let dispatches: u32 = ops.map(|op| if let Op::Attention { .. } = op { 3 } else { 1 }).sum();
    let routed = planner.program.stages.iter().filter_map(|stage| stage.routed);
    let dispatches = dispatches
        + routed.map(|routed| if plan.directory_bytes > 0 { 5 } else { 1 + 4 * routed.chosen }).sum::<u32>();
    Ok(seconds + f64::from(dispatches) * dispatch_seconds)
}

/// By the wall clock, since the host's share of a dispatch counts too.
fn small_dispatch_seconds(harness: &mut Harness) -> Result<f64> {
    const CALLS: usize = 200;
    let case = crate::check::rowwise::norm(harness, 1, 4, 256, 256, Combine::Replace)?;
    case.run(&mut *harness.backend, 0)?;
    harness.backend.finish()?;
    let start = Instant::now();
    (0..CALLS).try_for_each(|turn| case.run(&mut *harness.backend, turn))?;
    harness.backend.finish()?;
    Ok(start.elapsed().as_secs_f64() / CALLS as f64)
}
