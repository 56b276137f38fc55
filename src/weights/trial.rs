//! Streams made-up weights along one upload path, to check it and to time it.

use std::{sync::Arc, time::Instant};

use super::{
    order::Order,
    readers::Readers,
    streamer::{StreamOptions, Streamer},
};
use crate::{
    backend::{Backend, Read, Upload, kernel::DeviceTile},
    checkpoint::{Encoding, FileReader, Matrix, Span},
    error::{Error, Result},
    plan::{Buckets, Layout, Tier},
    quant::Float,
    random::Random,
};

/// One path, streaming one matrix from the RAM tier.
pub struct Trial {
    buckets: Arc<Buckets>,
    streamer: Streamer,
}

impl Trial {
    /// Takes `1 + lookahead` times the largest bucket of device memory.
    pub fn new(
        backend: &mut dyn Backend,
        upload: Upload,
        buckets: &Arc<Buckets>,
        lookahead: usize,
    ) -> Result<Self> {
        Self::with(backend, StreamOptions { upload, ..StreamOptions::default() }, buckets, lookahead)
    }

    pub fn with(
        backend: &mut dyn Backend,
        options: StreamOptions,
        buckets: &Arc<Buckets>,
        lookahead: usize,
    ) -> Result<Self> {
        let tiers = vec![Tier::Ram; buckets.buckets.len()];
        Self::filled(backend, options, Layout { buckets: buckets.clone(), tiers, slots: 1, lookahead })
    }

    /// With nothing to stream, for comparison.
    pub fn resident(backend: &mut dyn Backend, upload: Upload, buckets: &Arc<Buckets>) -> Result<Self> {
        let tiers = vec![Tier::Vram; buckets.buckets.len()];
        Self::filled(
            backend,
            StreamOptions { upload, ..StreamOptions::default() },
            Layout { buckets: buckets.clone(), tiers, slots: 0, lookahead: 1 },
        )
    }

    fn filled(backend: &mut dyn Backend, options: StreamOptions, layout: Layout) -> Result<Self> {
        let readers = Arc::new(Readers::start(None, None, &backend.monitor().trace)?);
        let order = Order::whole_cycle(&layout);
        let mut trial =
            Self { buckets: layout.buckets.clone(), streamer: Streamer::new(readers, layout, order) };
        trial.streamer.allocate_transit(backend, options)?;
        trial.streamer.allocate_residences(backend)?;
        trial.sweep(backend, |_, _| Ok(()))?;
        Ok(trial)
    }

    /// Buckets of one random BF16 matrix, each a tile that differs from the others.
    pub fn noise(bucket_bytes: u64, count: u32) -> Arc<Buckets> {
        let cols = bucket_bytes.isqrt().next_power_of_two().max(128);
        let bucket_rows = (bucket_bytes / (2 * cols)).max(1);
        let bucket_rows = if bucket_rows >= 64 { bucket_rows / 64 * 64 } else { bucket_rows };
        let rows = bucket_rows as u32 * count;
        let mut bytes = vec![0; 2 * cols as usize * rows as usize];
        Random::new(1).fill(&mut bytes);
        // Ordinary magnitudes: some processors are slow on the others.
        bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x3c);
        let data = Span::in_memory(bytes);
        let matrix =
            Matrix { rows, cols: cols as u32, first_row: 0, data, encoding: Encoding::Float(Float::Bf16) };
        Arc::new(Buckets::cut(&[matrix], 2 * cols * bucket_rows))
    }

    /// The seconds that a pass takes, with `work` recorded for each tile.
    pub fn sweep(
        &mut self,
        backend: &mut dyn Backend,
        mut work: impl FnMut(&mut dyn Backend, DeviceTile) -> Result<()>,
    ) -> Result<f64> {
        self.streamer.pause(backend)?;
        let start = Instant::now();
        for tile in &self.buckets.tiles {
            self.streamer.hold(backend, tile.bucket..tile.bucket + 1)?;
            work(backend, self.streamer.tile(tile))?;
        }
        self.streamer.hold(backend, 0..0)?;
        backend.finish()?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Fails unless the device sees the bytes that were sent.
    pub fn verify(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let mut files = FileReader::default();
        let compare = |backend: &mut dyn Backend, tile: DeviceTile| {
            let sent = files.read_all(&tile.layout.pieces[0].1)?;
            let mut seen = vec![0; sent.len()];
            backend.read(&mut [Read { source: tile.buffer, offset: tile.offset, target: &mut seen }])?;
            if seen == sent { Ok(()) } else { Err(Error::Device("an upload changed the bytes".into())) }
        };
        self.sweep(backend, compare).map(drop)
    }
}
