//! Moves one tensor into a shard, quantized or as it is, a small piece on each core at a time.

use rayon::prelude::*;

use super::{
    companions,
    compression::Compression,
    quantize::{self, BLOCK},
    shard::{Entry, ShardWriter},
    work::Work,
};
use crate::{
    checkpoint::{Caching, FileReader, Tensor},
    error::Result,
    quant::Float,
};

/// About 2 MiB of buffers a thread. Only the scales, a sixteenth of a byte a weight, are held whole.
const PIECE_VALUES: usize = 1 << 18;
const COPY_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub enum Treatment {
    Quantize(Compression, Float),
    /// Copied, but refused unless finite.
    Check(Float),
    /// The run never reads it, so its type and values are not ours to judge.
    Carry,
}

pub struct Conversion {
    /// Not the source's name where a tied embedding becomes a head.
    pub name: String,
    pub source: Tensor,
    pub treatment: Treatment,
}

impl Conversion {
    pub fn entries(&self) -> Vec<Entry> {
        match self.treatment {
            Treatment::Quantize(compression, _) => {
                companions::entries(compression, &self.name, &self.source.shape)
            }
            _ => vec![Entry::new(&self.name, self.source.dtype, &self.source.shape)],
        }
    }

    pub fn write(&self, out: &mut ShardWriter, work: &Work) -> Result<()> {
        match self.treatment {
            Treatment::Quantize(Compression::FourBit, float) => {
                let [rows, cols] = companions::rows_and_cols(&self.source.shape);
                let mut scales = vec![0.0; (rows * cols).div_ceil(BLOCK as u64) as usize];
                self.in_pieces(float, BLOCK, &mut scales, work, |first, values, scales| {
                    out.write(&self.name, first / 2, &quantize::nf4(values, scales))
                })?;
                companions::write_nf4(out, &self.name, &self.source.shape, float, &quantize::nest(&scales))
            }
            Treatment::Quantize(Compression::EightBit, float) => {
                let [rows, cols] = companions::rows_and_cols(&self.source.shape);
                let mut scales = vec![0.0; rows as usize];
                self.in_pieces(float, cols as usize, &mut scales, work, |first, values, scales| {
                    out.write(&self.name, first, &quantize::int8(values, cols as usize, scales))
                })?;
                if !all_finite(&scales) {
                    return Err(self
                        .source
                        .fault("has a value too large for 8 bits; use --compression 4bit"));
                }
                companions::write_int8(out, &self.name, &scales)
            }
            Treatment::Check(_) | Treatment::Carry => self.copy(out, work),
        }
    }

    /// Gives `quantize` whole groups of values, with the first value's index and the groups' scales.
    fn in_pieces(
        &self,
        float: Float,
        group: usize,
        scales: &mut [f32],
        work: &Work,
        quantize: impl Fn(u64, &mut [f32], &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        let groups = PIECE_VALUES.div_ceil(group);
        let piece_values = (groups * group) as u64;
        let pieces = scales.par_chunks_mut(groups).enumerate();
        pieces.try_for_each_init(Piece::default, |piece, (index, scales)| {
            self.read(piece, index as u64, piece_values * float.bytes())?;
            self.decode(piece, float)?;
            quantize(index as u64 * piece_values, &mut piece.values, scales)?;
            work.advance(piece.bytes.len() as u64)
        })
    }

    fn copy(&self, out: &ShardWriter, work: &Work) -> Result<()> {
        let pieces = (0..self.source.span.bytes.div_ceil(COPY_BYTES)).into_par_iter();
        pieces.try_for_each_init(Piece::default, |piece, index| {
            self.read(piece, index, COPY_BYTES)?;
            if let Treatment::Check(float) = self.treatment {
                self.decode(piece, float)?;
            }
            out.write(&self.name, index * COPY_BYTES, &piece.bytes)?;
            work.advance(piece.bytes.len() as u64)
        })
    }

    fn read(&self, piece: &mut Piece, index: u64, piece_bytes: u64) -> Result<()> {
        let whole = &self.source.span;
        let span = whole.slice(index * piece_bytes..whole.bytes.min((index + 1) * piece_bytes));
        piece.bytes.resize(span.bytes as usize, 0);
        piece.reader.read(&span, &mut piece.bytes, Caching::Cached)
    }

    fn decode(&self, piece: &mut Piece, float: Float) -> Result<()> {
        piece.values.clear();
        float.decode(&piece.bytes, &mut piece.values);
        match all_finite(&piece.values) {
            true => Ok(()),
            false => Err(self.source.fault("holds a NaN or an infinity; download the model again")),
        }
    }
}

/// One thread's buffers.
#[derive(Default)]
struct Piece {
    reader: FileReader,
    bytes: Vec<u8>,
    values: Vec<f32>,
}

fn all_finite(values: &[f32]) -> bool {
    quantize::largest_magnitude(values).is_finite()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use safetensors::Dtype;

    use super::*;
    use crate::{
        checkpoint::{Span, Tensors},
        compress::{Watcher, shard::Shard},
        random::Random,
    };

    type Stored = Vec<(String, Dtype, Vec<u64>, Vec<u8>)>;

    fn fixture(name: &str) -> Stored {
        let folder = tempfile::tempdir().unwrap();
        let path = format!("{}/tests/data/quantize/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
        std::fs::copy(path, folder.path().join("model.safetensors")).unwrap();
        stored(folder.path())
    }

    fn stored(folder: &Path) -> Stored {
        let bytes = |tensor: &Tensor| FileReader::default().read_all(&tensor.span).unwrap();
        let tensors = Tensors::open(folder).unwrap();
        tensors.iter().map(|one| (one.name.clone(), one.dtype, one.shape.clone(), bytes(one))).collect()
    }

    fn quantized(source: Stored, compression: Compression) -> Result<Stored> {
        let weights = source.into_iter().map(|(name, dtype, shape, bytes)| {
            let source =
                Tensor { block: None, name: name.clone(), dtype, shape, span: Span::in_memory(bytes) };
            let float = source.float().unwrap();
            Conversion { name, source, treatment: Treatment::Quantize(compression, float) }
        });
        let weights: Vec<_> = weights.collect();
        let entries = weights.iter().flat_map(Conversion::entries).collect();
        let shard = Shard { file_name: "model.safetensors".into(), weights, entries };
        let folder = tempfile::tempdir().unwrap();
        let mut out = shard.create(folder.path())?;
        for weight in &shard.weights {
            weight.write(&mut out, &Watcher::default().begin("", 0))?;
        }
        out.finish()?;
        Ok(stored(folder.path()))
    }

    fn matrix(values: &[f32], cols: u64) -> Stored {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        vec![("m.weight".into(), Dtype::F32, vec![values.len() as u64 / cols, cols], bytes)]
    }

    #[test]
    fn every_byte_equals_bitsandbytes() {
        for (compression, name) in [(Compression::FourBit, "nf4"), (Compression::EightBit, "int8")] {
            let ours = quantized(fixture("source"), compression).unwrap();
            let theirs = fixture(name);
            assert_eq!(ours.len(), theirs.len());
            for (ours, theirs) in ours.iter().zip(&theirs) {
                assert_eq!(ours, theirs);
            }
        }
    }

    #[test]
    fn pieces_join_as_if_the_matrix_were_quantized_whole() {
        let rows = 701;
        let cols = 1001;
        let mut values = Random::new(1).values(rows * cols);
        assert!(values.len() > 2 * PIECE_VALUES);
        let [four, eight] = [Compression::FourBit, Compression::EightBit]
            .map(|compression| quantized(matrix(&values, cols.into()), compression).unwrap());
        let bytes = |stored: &Stored, name| stored.iter().find(|one| one.0 == name).unwrap().3.clone();

        let mut scales = vec![0.0; values.len().div_ceil(BLOCK)];
        assert!(bytes(&four, "m.weight") == quantize::nf4(&values, &mut scales));
        assert!(bytes(&four, "m.weight.absmax") == quantize::nest(&scales).codes);
        assert!(bytes(&eight, "m.weight") == quantize::int8(&mut values, cols as usize, &mut scales));
    }

    #[test]
    fn values_that_cannot_be_stored_are_refused_by_name() {
        for (value, compression, problem) in [
            (f32::NAN, Compression::FourBit, "m.weight holds a NaN"),
            (f32::NEG_INFINITY, Compression::EightBit, "m.weight holds a NaN or an infinity"),
            (70_000.0, Compression::EightBit, "m.weight has a value too large"),
        ] {
            let message = quantized(matrix(&[1.0, value, 2.0, 3.0], 2), compression).unwrap_err().to_string();
            assert!(message.contains(problem), "{message}");
        }
    }
}
