//! Picks the upload path by timing each with kernels running, once for an adapter and its driver.

use std::{collections::BTreeMap, time::Instant};

use serde::{Serialize, de::DeserializeOwned};

use super::{streamer::StreamOptions, trial::Trial};
use crate::{
    backend::{
        Backend, Claim, Device, HostBlock, Kernel, Place, Upload,
        kernel::{DeviceTile, Product},
    },
    error::{Error, Result},
    plan::{Layout, Tier},
    size::MIB,
};

/// What was measured under these conditions before, or else what `measure` finds now.
pub fn measure_once<T: Clone + Serialize + DeserializeOwned>(
    device: &dyn Device,
    subject: &str,
    conditions: String,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let file = device.remembered(subject);
    let mut known: BTreeMap<String, T> = file.as_ref().and_then(|file| file.read()).unwrap_or_default();
    if let Some(result) = known.get(&conditions) {
        return Ok(result.clone());
    }
    tracing::debug!("measuring {subject}: {conditions}");
    let result = measure()?;
    known.insert(conditions, result.clone());
    if let Some(Err(error)) = file.map(|file| file.write(&known)) {
        tracing::debug!("it will be measured again: {error}");
    }
    Ok(result)
}

/// Whether the RAM tier is worth pinning. amdgpu walks every pinned page at every submission, which
/// for a large tier costs far more than the copy that pinning saves.
pub fn pinning_pays(device: &dyn Device, backend: &mut dyn Backend, layout: &Layout) -> Result<bool> {
    /// A tier that is smaller is quick to walk.
    const SAMPLE_BYTES: u64 = 64 * MIB;
    /// What pinning saves is a copy on the host, at about this rate.
    const COPIED_BYTES_PER_SECOND: f64 = 10e9;
    const SUBMISSIONS_PER_BUCKET: f64 = 2.0;

    let pinned_bytes = layout.memory_in(Tier::Ram).min(device.ledger().pinnable_bytes());
    if device.info().software || !device.uploads().contains(&Upload::Imported) || pinned_bytes < SAMPLE_BYTES
    {
        return Ok(true);
    }
    let sample_bytes = if pinned_bytes >= 4 * SAMPLE_BYTES { 4 * SAMPLE_BYTES } else { SAMPLE_BYTES };
    let walk_seconds = measure_once(device, "pinning", format!("seconds for {sample_bytes} bytes"), || {
        let usual = quickest_submission(backend)?;
        let sample = HostBlock::new(sample_bytes)?;
        let _pinned = backend
            .pin(&sample, Claim::Spare)
            .ok_or_else(|| Error::OutOfMemory("the driver pins too little".into()))?;
        Ok((quickest_submission(backend)? - usual).max(0.0))
    });
    let saved_seconds = layout.buckets.largest_bytes() as f64 / COPIED_BYTES_PER_SECOND;
    match walk_seconds {
        Ok(seconds) => {
            Ok(SUBMISSIONS_PER_BUCKET * seconds * (pinned_bytes as f64 / sample_bytes as f64) < saved_seconds)
        }
        // The little that such a driver does pin is quick to walk.
        Err(Error::OutOfMemory(_)) => Ok(true),
        Err(error) => Err(error),
    }
}

fn quickest_submission(backend: &mut dyn Backend) -> Result<f64> {
    let mut quickest = f64::INFINITY;
    for _ in 0..32 {
        let start = Instant::now();
        backend.read(&mut [])?;
        quickest = quickest.min(start.elapsed().as_secs_f64());
    }
    Ok(quickest)
}

/// The fastest path that delivers the right bytes. It works within the memory that the plan's
/// transit buffers and scratch will take.
pub fn choose_upload(device: &dyn Device, backend: &mut dyn Backend, layout: &Layout) -> Result<Upload> {
    let candidates = device.uploads();
    if candidates.len() == 1 {
        return Ok(candidates[0]);
    }
    // What is read from the disk, or cannot be pinned, is copied by the host on every path.
    let pinned_bytes = layout.bytes_in(Tier::Ram).min(device.ledger().pinnable_bytes());
    let streamed_bytes = layout.bytes_in(Tier::Ram) + layout.bytes_in(Tier::Disk);
    let pins_tier = 2 * pinned_bytes > streamed_bytes && pinning_pays(device, backend, layout)?;
    let transit_bytes = layout.buckets.largest_bytes();
    let conditions = format!(
        "{candidates:?}, {} buffers of up to {} bytes, pinned: {pins_tier}",
        layout.lookahead,
        transit_bytes.next_power_of_two()
    );
    let options = StreamOptions { pins_tier, least_transit_bytes: transit_bytes, ..StreamOptions::default() };
    measure_once(device, "uploads", conditions, || {
        let mut best = (Upload::Ring, f64::INFINITY);
        for upload in candidates {
            let outcome = time_path(device, backend, layout, StreamOptions { upload, ..options });
            backend.release_buffers()?;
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
    device: &dyn Device,
    backend: &mut dyn Backend,
    layout: &Layout,
    options: StreamOptions,
) -> Result<f64> {
    let buckets = Trial::noise(layout.buckets.largest_bytes().min(8 * MIB), 6);
    let last_tile = &buckets.tiles.last().expect("there are six").layout;
    // As in a pass that verifies a few drafts, which a CPU would be too slow over.
    let tokens = if device.info().software { 1 } else { 4 };
    let rows_of = |width: u32| backend.allocate("activations", 4 * u64::from(tokens * width), Place::Device);
    let input = rows_of(last_tile.cols)?;
    let output = rows_of(last_tile.rows.end)?;
    let multiply = |backend: &mut dyn Backend, tile: DeviceTile| {
        backend.run(Kernel::Product(Product::plain(tile, &input, tokens, &output, last_tile.rows.end)))
    };

    let mut trial = Trial::with(backend, options, &buckets, layout.lookahead)?;
    trial.verify(backend)?;
    // The first sweep may compile the kernel, and wakes the GPU.
    (0..3).try_fold(f64::INFINITY, |best, _| Ok(best.min(trial.sweep(backend, multiply)?)))
}
