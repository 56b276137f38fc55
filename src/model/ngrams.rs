//! The sizes and hashes of an n-gram table.

use safetensors::Dtype;

use crate::{
    checkpoint::{Config, FileReader, Tensors},
    error::Result,
    program::{Lookup, Ngrams},
    random::{GOLDEN_RATIO, mix},
    small_file::REMEDY,
};

const MAX_HEADS: u32 = 256;

pub struct NgramTable {
    pub layer: usize,
    pub ngrams: Ngrams,
    pub shape: [u32; 2],
    /// Of all the rows that a token picks.
    pub width: u32,
    pub taps: u32,
}

impl NgramTable {
    pub fn read_all(config: &Config) -> Result<Vec<Self>> {
        let mut layers: Vec<usize> = config.get("ple_layer_ids")?.unwrap_or_default();
        layers.sort_unstable();
        layers.dedup();
        let count = config.size("num_hidden_layers")? as usize;
        if layers.len() > 16 || layers.iter().any(|layer| !(1..=count).contains(layer)) {
            return Err(config
                .wrong(format!("`ple_layer_ids` is {layers:?}, but the layers count from 1 to {count}")));
        }
        layers.into_iter().enumerate().map(|(number, layer)| Self::read(config, number, layer - 1)).collect()
    }

    fn read(config: &Config, number: usize, layer: usize) -> Result<Self> {
        config.only("ngram_size", &[2, 3, 4].map(Into::into))?;
        config.only("ple_conv_kernel_size", &[2, 3, 4, 5, 6, 7, 8].map(Into::into))?;
        let length = config.size_or("ngram_size", 3)?;
        let heads = (length - 1) * config.size_or("heads_per_ngram", 8)?;
        let width = config.size_or("ple_embed_dim", config.size("hidden_size")?)?;
        let misfit = || config.wrong("the n-gram table's sizes do not fit together".into());
        if heads > MAX_HEADS || !width.is_multiple_of(heads) {
            return Err(misfit());
        }
        let least: u32 = config.get("ngram_vocab_size_base")?.unwrap_or(20_000_000);
        let primes =
            (i64::from(least.max(2))..).filter(|&size| (2..=size.isqrt()).all(|factor| size % factor != 0));
        let primes = || primes.skip(number * heads as usize).take(heads as usize).collect();
        // A GGUF file lists what a config implies.
        let sizes: Vec<i64> = config.get("ngram_heads_vocab_sizes")?.unwrap_or_else(primes);
        let starts =
            sizes.iter().scan(0i64, |end, &size| Some(std::mem::replace(end, end.saturating_add(size))));
        let ngrams = Ngrams {
            multipliers: config
                .get("layer_multipliers")?
                .map_or_else(|| multipliers(config, number, length), Ok)?,
            offsets: config.get("ngram_heads_offsets")?.unwrap_or_else(|| starts.collect()),
            sizes,
            end_token: *config
                .token_ids("eos_token_id")?
                .first()
                .ok_or_else(|| config.wrong("`eos_token_id` is missing".into()))?,
        };
        let step = u64::from(config.size_or("make_ngram_vocab_size_divisible_by", 128)?);
        let used = ngrams.sizes.iter().fold(0u32, |rows, &size| rows.saturating_add(size as u32));
        let rows = config.get("ngram_rows")?.unwrap_or(u64::from(used).next_multiple_of(step));
        match u32::try_from(rows) {
            Ok(rows) if fits(&ngrams, [length, heads], rows) => Ok(Self {
                layer,
                ngrams,
                shape: [rows, width / heads],
                width,
                taps: config.size_or("ple_conv_kernel_size", 4)?,
            }),
            _ => Err(misfit()),
        }
    }
}

fn fits(ngrams: &Ngrams, [length, heads]: [u32; 2], rows: u32) -> bool {
    let lies_within = |(&size, &offset): (&i64, &i64)| {
        size > 0 && offset >= 0 && offset.saturating_add(size) <= rows.into()
    };
    [&ngrams.multipliers, &ngrams.sizes, &ngrams.offsets].map(|list| list.len() as u32)
        == [length, heads, heads]
        && ngrams.sizes.iter().zip(&ngrams.offsets).all(lies_within)
}

/// Odd numbers from SplitMix64, small enough that no token's product overflows.
fn multipliers(config: &Config, number: usize, length: u32) -> Result<Vec<i64>> {
    let seed = (config.get::<i64>("seed")?.unwrap_or(1234) as u64).wrapping_add(10_007 * number as u64);
    let bound = (i64::MAX as u64 / u64::from(config.size("vocab_size")?) / 2).max(1);
    let multiplier =
        |place: u64| 2 * (mix(seed.wrapping_add(GOLDEN_RATIO.wrapping_mul(place + 2))) % bound) as i64 + 1;
    Ok((0..length.into()).map(multiplier).collect())
}

/// As in transformers, what a checkpoint stores counts before what its config implies.
pub fn apply_stored_hashes(lookup: &mut Lookup, tensors: &Tensors) -> Result<()> {
    let Some(ngrams) = lookup.ngrams.as_mut().filter(|_| !tensors.headers_only) else { return Ok(()) };
    let lengths = [&ngrams.multipliers, &ngrams.sizes].map(|list| list.len() as u32);
    let module = lookup.table.name.trim_end_matches("ngram_embedding.weight");
    for name in ["layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"] {
        let Some(tensor) = tensors.find(&format!("{module}{name}")) else { continue };
        let misfit = || tensor.fault(format_args!("does not fit the n-gram table; {REMEDY}"));
        if tensor.dtype != Dtype::I64 || tensor.span.bytes > 8 * u64::from(MAX_HEADS) {
            return Err(misfit());
        }
        let values = bytemuck::pod_collect_to_vec(&FileReader::default().read_all(&tensor.span)?);
        match name {
            "layer_multipliers" => ngrams.multipliers = values,
            "ngram_heads_offsets" => ngrams.offsets = values,
            _ => ngrams.sizes = values,
        }
        if !fits(ngrams, lengths, lookup.table.row_count()) {
            return Err(misfit());
        }
    }
    Ok(())
}
