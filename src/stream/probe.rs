//! Picks the upload path by timing each with kernels running, once for an adapter and its driver.

use std::{collections::BTreeMap, time::Instant};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    placement::{Home, Layout},
    streamer::StreamOptions,
    transit::Upload,
    trial::Trial,
};
use crate::{
    checkpoint::Format,
    error::{Error, Result},
    gpu::{Claim, Commands, Courier, Gpu, HostBlock, StagingHeap, Usage},
    kernels::{
        choices::candidates,
        product::{DeviceTile, Product},
    },
    program::Combine,
    size::MIB,
};

/// The paths worth trying. Without resizable BAR, mapped slots would lie in host memory, and
/// kernels would fetch them across the link again and again.
pub fn uploads(gpu: &Gpu) -> Vec<Upload> {
    let maps_all = gpu.capabilities.shares_host_memory()
        || gpu.memory().is_some_and(|memory| memory.staging == StagingHeap::Device);
    let offered = [true, gpu.capabilities.mappable_storage && maps_all, gpu.imports_host_memory];
    [Upload::Ring, Upload::Mapped, Upload::Imported]
        .into_iter()
        .filter(|&upload| offered[upload as usize])
        .collect()
}

/// What was measured under these conditions before, or else what `measure` finds now.
fn measure_once<T: Copy + Serialize + DeserializeOwned>(
    gpu: &Gpu,
    subject: &str,
    conditions: String,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let file = gpu.remembered(subject);
    let mut known: BTreeMap<String, T> = file.as_ref().and_then(|file| file.read()).unwrap_or_default();
    if let Some(&result) = known.get(&conditions) {
        return Ok(result);
    }
    tracing::debug!("measuring {subject}: {conditions}");
    let result = measure()?;
    known.insert(conditions, result);
    if let Some(Err(error)) = file.map(|file| file.write(&known)) {
        tracing::debug!("it will be measured again: {error}");
    }
    Ok(result)
}

/// Whether the RAM tier is worth pinning. amdgpu walks every pinned page at every submission, which
/// for a large tier costs far more than the copy that pinning saves.
pub fn pinning_pays(commands: &mut Commands, layout: &Layout) -> Result<bool> {
    /// A tier that is smaller is quick to walk.
    const SAMPLE_BYTES: u64 = 64 * MIB;
    /// What pinning saves is a copy on the host, at about this rate.
    const COPIED_BYTES_PER_SECOND: f64 = 10e9;
    const SUBMISSIONS_PER_PARCEL: f64 = 2.0;

    let gpu = commands.gpu.clone();
    let pinned_bytes = layout.memory_in(Home::Ram).min(gpu.ledger.pinnable_bytes());
    if gpu.info.software || !gpu.imports_host_memory || pinned_bytes < SAMPLE_BYTES {
        return Ok(true);
    }
    let sample_bytes = if pinned_bytes >= 4 * SAMPLE_BYTES { 4 * SAMPLE_BYTES } else { SAMPLE_BYTES };
    let walk_seconds = measure_once(&gpu, "pinning", format!("seconds for {sample_bytes} bytes"), || {
        let usual = quickest_submission(commands)?;
        let mut sample = HostBlock::new(sample_bytes)?;
        if !sample.import(&gpu, Claim::Spare) {
            return Err(Error::OutOfMemory("the driver pins too little".into()));
        }
        Ok((quickest_submission(commands)? - usual).max(0.0))
    });
    let saved_seconds = layout.parcels.largest_bytes() as f64 / COPIED_BYTES_PER_SECOND;
    match walk_seconds {
        Ok(seconds) => {
            Ok(SUBMISSIONS_PER_PARCEL * seconds * (pinned_bytes as f64 / sample_bytes as f64) < saved_seconds)
        }
        // The little that such a driver does pin is quick to walk.
        Err(Error::OutOfMemory(_)) => Ok(true),
        Err(error) => Err(error),
    }
}

fn quickest_submission(commands: &mut Commands) -> Result<f64> {
    let mut quickest = f64::INFINITY;
    for _ in 0..32 {
        let start = Instant::now();
        commands.finish_verified()?;
        quickest = quickest.min(start.elapsed().as_secs_f64());
    }
    Ok(quickest)
}

/// The fastest path that delivers the right bytes. It works within the memory that the plan's
/// transit buffers, workspace and courier will take.
pub fn choose_upload(commands: &mut Commands, courier: &Courier, layout: &Layout) -> Result<Upload> {
    let gpu = commands.gpu.clone();
    let candidates = uploads(&gpu);
    if candidates.len() == 1 {
        return Ok(Upload::Ring);
    }
    // What is read from the disk, or cannot be pinned, is copied by the host on every path.
    let pinned_bytes = layout.bytes_in(Home::Ram).min(gpu.ledger.pinnable_bytes());
    let streamed_bytes = layout.bytes_in(Home::Ram) + layout.bytes_in(Home::Disk);
    let pins_tier = 2 * pinned_bytes > streamed_bytes && pinning_pays(commands, layout)?;
    let transit_bytes = layout.parcels.largest_bytes();
    let conditions = format!(
        "{candidates:?}, {} buffers of up to {} bytes, pinned: {pins_tier}",
        layout.lookahead,
        transit_bytes.next_power_of_two()
    );
    let options = StreamOptions { pins_tier, least_transit_bytes: transit_bytes, ..StreamOptions::default() };
    measure_once(&gpu, "uploads", conditions, || {
        let mut best = (Upload::Ring, f64::INFINITY);
        for upload in candidates {
            let outcome = time_path(commands, courier, layout, StreamOptions { upload, ..options });
            commands.release_buffers()?;
            match outcome {
                Ok(seconds) if seconds < best.1 => best = (upload, seconds),
                Ok(_) => {}
                Err(error @ Error::Interrupted) => return Err(error),
                Err(error) if upload == Upload::Ring => return Err(error),
                Err(error) => tracing::debug!("not using the {} upload path: {error}", upload.name()),
            }
        }
        Ok(best.0)
    })
}

/// The seconds of a sweep that multiplies what it moves. Which paths overlap the two differs by
/// driver: a ring in the BAR does, like mapped slots, and a copy on the GPU's queue may not.
fn time_path(
    commands: &mut Commands,
    courier: &Courier,
    layout: &Layout,
    options: StreamOptions,
) -> Result<f64> {
    let gpu = commands.gpu.clone();
    let parcels = Trial::noise(layout.parcels.largest_bytes().min(8 * MIB), 6);
    let last_tile = &parcels.tiles.last().expect("there are six").layout;
    // As in a pass that verifies a few drafts, which a CPU would be too slow over.
    let tokens = if gpu.info.software { 1 } else { 4 };
    let rows_of = |width: u32| gpu.allocate("activations", 4 * u64::from(tokens * width), Usage::Storage);
    let input = rows_of(last_tile.cols)?;
    let output = rows_of(last_tile.rows.end)?;
    let product = Product {
        input: &input,
        tokens,
        output: &output,
        output_width: last_tile.rows.end,
        vectors: &input,
        bias_at: None,
        combine: Combine::Replace,
    };
    let method = candidates(&gpu.capabilities, Format::Bf16, tokens)[0];
    let multiply = |commands: &mut Commands, tile: DeviceTile| product.record(commands, method, tile);

    let mut trial = Trial::with(commands, options, &parcels, layout.lookahead)?;
    trial.verify(commands, courier)?;
    // The first sweep may compile the kernel, and wakes the GPU.
    (0..3).try_fold(f64::INFINITY, |best, _| Ok(best.min(trial.sweep(commands, multiply)?)))
}
