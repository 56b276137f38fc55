//! How fast weights come from the disk and cross to the device, and how well that overlaps computing.

use std::{
    fs::File,
    io::Write,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use serde::Serialize;

use crate::{
    backend::{
        Backend, Kernel, Upload,
        kernel::{DeviceTile, Product},
    },
    check::{case::Harness, weights::random_matrix},
    checkpoint::{Caching, Encoding, Matrix, Source, Span, read_blocks_directly},
    error::{Error, Result},
    plan::Buckets,
    quant::{Float, Format},
    random::Random,
    size::{MIB, Size},
    trace::Monitor,
    weights::{Trial, read_rate},
};

const OVERLAP_ROWS: u32 = 64;

#[derive(Serialize)]
pub struct DiskRates {
    /// Aligned direct reads that are thrown away, at the best of 1, 4 and 8 at once.
    pub direct_gb_per_second: f64,
    /// The engine's readers, past the file cache.
    pub readers_gb_per_second: f64,
}

#[derive(Serialize)]
pub struct UploadRate {
    pub upload: Upload,
    /// From the RAM tier, with nothing computed.
    pub gb_per_second: f64,
    /// A sweep of NF4 weights: only moved, only multiplied by 64 rows, and both.
    pub transfer_seconds: f64,
    pub compute_seconds: f64,
    pub both_seconds: f64,
    /// The share of the shorter that the longer hid: 1 is perfect, 0 is none.
    pub overlap: f64,
}

/// Writes a file of noise in the folder, reads it, and deletes it.
pub fn disk(folder: &Path, bytes: u64, monitor: &Monitor) -> Result<DiskRates> {
    let bytes = bytes.next_multiple_of(32 * MIB);
    std::fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    if fs4::available_space(folder).map_err(Error::io("examine", folder))? < bytes {
        return Err(Error::InvalidInput(format!(
            "{} has no room for a test file of {}; choose another --dir",
            folder.display(),
            Size(bytes)
        )));
    }
    let mut file = tempfile::NamedTempFile::with_prefix_in("sluice-bench-", folder)
        .map_err(Error::io("write in", folder))?;
    let path = file.path().to_owned();
    let mut noise = vec![0; 32 * MIB as usize];
    let mut random = Random::new(0);
    for _ in 0..bytes / (32 * MIB) {
        monitor.check_interrupt()?;
        random.fill(&mut noise);
        file.write_all(&noise).map_err(Error::io("write", &path))?;
    }
    file.as_file().sync_all().map_err(Error::io("write", &path))?;
    let _removed_on_drop = file.into_temp_path();
    let metadata = File::open(&path).and_then(|file| file.metadata()).map_err(Error::io("open", &path))?;

    // Like a real tensor, it starts at an odd offset.
    let data = Span { source: Arc::new(Source::file(&path, &metadata)), offset: 1, bytes: bytes - 1 };
    let matrix = Matrix {
        rows: (data.bytes / 16_384) as u32,
        cols: 8192,
        first_row: 0,
        data,
        encoding: Encoding::Float(Float::Bf16),
    };
    let buckets = Arc::new(Buckets::cut(&[matrix], 32 * MIB));
    let mut direct = 0.0f64;
    let mut readers = 0.0f64;
    for threads in [1, 4, 8] {
        monitor.check_interrupt()?;
        direct = direct.max(direct_rate(&path, bytes, threads)?);
        readers = readers.max(read_rate(&buckets, 0..buckets.buckets.len(), Caching::Direct, Duration::MAX)?);
    }
    Ok(DiskRates { direct_gb_per_second: direct / 1e9, readers_gb_per_second: readers / 1e9 })
}

fn direct_rate(path: &Path, bytes: u64, threads: usize) -> Result<f64> {
    const STEP: u64 = 4 * MIB;
    let next = AtomicU64::new(0);
    let start = Instant::now();
    let offsets = || {
        std::iter::repeat_with(|| next.fetch_add(STEP, Ordering::Relaxed))
            .take_while(|&offset| offset < bytes)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads)
            .map(|_| scope.spawn(|| read_blocks_directly(path, offsets(), STEP as usize)))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("reads do not panic"))
    })
    .map_err(Error::io("read", path))?;
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}

pub fn upload(harness: &mut Harness, upload: Upload) -> Result<UploadRate> {
    let software = harness.device.info().runs_on_cpu();
    let (cols, rows, bucket_bytes) =
        if software { (2048, 65_536, 4 * MIB) } else { (8192, 131_072, 48 * MIB) };
    let buckets = Arc::new(Buckets::cut(&[random_matrix(Format::Nf4Nested, rows, cols, 64)], bucket_bytes));
    let input = harness.allocate(OVERLAP_ROWS * cols)?;
    let output = harness.allocate(OVERLAP_ROWS * rows)?;
    let multiply = |backend: &mut dyn Backend, tile: DeviceTile| {
        backend.run(Kernel::Product(Product::plain(tile, &input, OVERLAP_ROWS, &output, rows)))
    };

    let backend = &mut *harness.backend;
    backend.write(&input, 0, bytemuck::cast_slice(&harness.random.values(OVERLAP_ROWS * cols)))?;
    let mut trial = Trial::new(backend, upload, &buckets, 4)?;
    trial.verify(backend)?;
    let mut transfer_seconds = f64::INFINITY;
    let mut compute_seconds = f64::INFINITY;
    let mut both_seconds = f64::INFINITY;
    let mut resident = Trial::resident(backend, upload, &buckets)?;
    for _ in 0..3 {
        transfer_seconds = transfer_seconds.min(trial.sweep(backend, |_, _| Ok(()))?);
        compute_seconds = compute_seconds.min(resident.sweep(backend, multiply)?);
        both_seconds = both_seconds.min(trial.sweep(backend, multiply)?);
    }
    backend.release_buffers()?;
    let overlap = ((transfer_seconds + compute_seconds - both_seconds)
        / transfer_seconds.min(compute_seconds))
    .clamp(0.0, 1.0);
    let gb_per_second = buckets.total_bytes() as f64 / transfer_seconds / 1e9;
    Ok(UploadRate { upload, gb_per_second, transfer_seconds, compute_seconds, both_seconds, overlap })
}
