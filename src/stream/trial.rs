//! Streams made-up weights along one upload path, to check it and to time it.

use std::{sync::Arc, time::Instant};

use super::{
    parcels::Parcels,
    placement::{Home, Layout},
    streamer::{StreamOptions, Streamer},
    transit::Upload,
};
use crate::{
    checkpoint::{Encoding, FileReader, Float, Matrix, Span},
    error::{Error, Result},
    gpu::{Commands, Courier},
    kernels::product::DeviceTile,
    random::Random,
};

/// One path, streaming one matrix from the RAM tier.
pub struct Trial {
    parcels: Arc<Parcels>,
    streamer: Streamer,
}

impl Trial {
    /// Takes `1 + lookahead` times the largest parcel of device memory.
    pub fn new(
        commands: &mut Commands,
        upload: Upload,
        parcels: &Arc<Parcels>,
        lookahead: usize,
    ) -> Result<Self> {
        Self::with(commands, StreamOptions { upload, ..StreamOptions::default() }, parcels, lookahead)
    }

    pub fn with(
        commands: &mut Commands,
        options: StreamOptions,
        parcels: &Arc<Parcels>,
        lookahead: usize,
    ) -> Result<Self> {
        let homes = vec![Home::Ram; parcels.parcels.len()];
        Self::filled(commands, options, Layout { parcels: parcels.clone(), homes, slots: 1, lookahead })
    }

    /// With nothing to stream, for comparison.
    pub fn resident(commands: &mut Commands, parcels: &Arc<Parcels>) -> Result<Self> {
        let homes = vec![Home::Vram; parcels.parcels.len()];
        Self::filled(
            commands,
            StreamOptions::default(),
            Layout { parcels: parcels.clone(), homes, slots: 0, lookahead: 1 },
        )
    }

    fn filled(commands: &mut Commands, options: StreamOptions, layout: Layout) -> Result<Self> {
        let mut trial =
            Self { parcels: layout.parcels.clone(), streamer: Streamer::new(commands, layout, None)? };
        trial.streamer.allocate(commands, options)?;
        trial.sweep(commands, |_, _| Ok(()))?;
        Ok(trial)
    }

    /// Parcels of one random BF16 matrix, each a tile that differs from the others.
    pub fn noise(parcel_bytes: u64, count: u32) -> Arc<Parcels> {
        let cols = parcel_bytes.isqrt().next_power_of_two().max(128);
        let parcel_rows = (parcel_bytes / (2 * cols)).max(1);
        let parcel_rows = if parcel_rows >= 64 { parcel_rows / 64 * 64 } else { parcel_rows };
        let rows = parcel_rows as u32 * count;
        let mut bytes = vec![0; 2 * cols as usize * rows as usize];
        Random::new(1).fill(&mut bytes);
        // Ordinary magnitudes: some processors are slow on the others.
        bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x3c);
        let data = Span::in_memory(bytes);
        let matrix =
            Matrix { rows, cols: cols as u32, first_row: 0, data, encoding: Encoding::Float(Float::Bf16) };
        Arc::new(Parcels::cut(&[matrix], 2 * cols * parcel_rows))
    }

    /// The seconds that a pass takes, with `work` recorded for each tile.
    pub fn sweep(
        &mut self,
        commands: &mut Commands,
        mut work: impl FnMut(&mut Commands, DeviceTile) -> Result<()>,
    ) -> Result<f64> {
        self.streamer.cancel_flights(commands)?;
        let start = Instant::now();
        for tile in &self.parcels.tiles {
            self.streamer.hold(commands, tile.parcel..tile.parcel + 1)?;
            work(commands, self.streamer.tile(tile))?;
        }
        self.streamer.hold(commands, 0..0)?;
        commands.finish()?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Fails unless the device sees the bytes that were sent.
    pub fn verify(&mut self, commands: &mut Commands, courier: &Courier) -> Result<()> {
        let mut files = FileReader::default();
        let compare = |commands: &mut Commands, tile: DeviceTile| {
            let sent = files.read_all(&tile.layout.pieces[0].1)?;
            let mut seen = vec![0; sent.len()];
            courier.read(commands, tile.buffer, tile.offset, &mut seen)?;
            if seen == sent { Ok(()) } else { Err(Error::Device("an upload changed the bytes".into())) }
        };
        self.sweep(commands, compare).map(drop)
    }
}
