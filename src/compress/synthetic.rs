//! Checkpoints of random weights at a real model's shapes.

use std::{collections::HashSet, fs, path::Path};

use half::bf16;
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Map, Value};

use super::{
    companions,
    compression::Compression,
    placeholders,
    presets::presets,
    quantize::{BLOCK, NESTED_BLOCK, NF4_TABLE, NestedScales},
    shard::{self, Entry, Shard, ShardWriter},
    work::{self, Watcher, Work},
};
use crate::{
    checkpoint::Config,
    error::{Error, Result},
    model,
    program::{Program, Transform},
    quant::Float,
    random::Random,
    size::MIB,
};

/// The spread of the logits, which gives a few tokens most of the probability.
const HEAD_GAIN: f32 = 3.0;
/// No model comes near this, and sums of such sizes stay far from overflow.
const MAX_TENSOR_VALUES: f64 = (1u64 << 36) as f64;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum SyntheticFormat {
    /// Double-quantized, with the embedding and the output head in BF16
    Nf4,
    Bf16,
    /// gpt-oss's experts as they are published, with the rest in BF16
    Mxfp4,
}

enum Fill {
    /// With this root mean square.
    Nf4(f32),
    Bf16(f32),
    Mxfp4(f32),
    Vector(Transform),
}

struct Weight {
    name: String,
    shape: Vec<u64>,
    fill: Fill,
}

impl Weight {
    fn mxfp4_names(&self) -> [String; 2] {
        ["blocks", "scales"].map(|part| format!("{}_{part}", self.name.trim_end_matches(".weight")))
    }

    fn entries(&self) -> Vec<Entry> {
        match self.fill {
            Fill::Nf4(_) => companions::entries(Compression::FourBit, &self.name, &self.shape),
            Fill::Mxfp4(_) => {
                let [codes, scales] = self.mxfp4_names();
                let blocks = [self.shape[0], self.shape[1], self.shape[2] / 32];
                vec![
                    Entry::new(&codes, Dtype::U8, &[&blocks[..], &[16]].concat()),
                    Entry::new(&scales, Dtype::U8, &blocks),
                ]
            }
            _ => vec![Entry::new(&self.name, Dtype::BF16, &self.shape)],
        }
    }
}

pub struct Synthetic {
    config: Map<String, Value>,
    shards: Vec<Shard<Weight>>,
    /// If there is a vision tower.
    patch_side: Option<u32>,
}

impl Synthetic {
    /// `model` is a preset's name or the path of a config.
    pub fn new(model: &str, format: Option<SyntheticFormat>, layers: Option<usize>) -> Result<Self> {
        let mut config = find_config(model)?;
        let takes_mxfp4 = config.require::<String>("model_type")? == "gpt_oss"
            && config.size("hidden_size")? % 32 == 0
            && config.size("intermediate_size")? % 32 == 0;
        let format =
            format.unwrap_or(if takes_mxfp4 { SyntheticFormat::Mxfp4 } else { SyntheticFormat::Nf4 });
        if format == SyntheticFormat::Mxfp4 && !takes_mxfp4 {
            return Err(Error::InvalidInput(
                "--format mxfp4 is for gpt-oss alone, at widths that are multiples of 32".into(),
            ));
        }
        if let Some(layers) = layers {
            match config.fields.get_mut("text_config").and_then(Value::as_object_mut) {
                Some(text) => set_layers(text, layers),
                None => set_layers(&mut config.fields, layers),
            }
        }
        config.fields.shift_remove("quantization_config");
        config.fields.shift_remove("torch_dtype");
        config.fields.insert("dtype".into(), "bfloat16".into());
        let program = model::program(&config, &|_| false)?;
        let tower = model::tower_config(&config)?.map(|tower| model::tower(&tower, program.embedding.cols()));
        let tower = tower.transpose()?;
        let mut weights = weights_of(&program, format);
        if let Some(tower) = &tower {
            weights.extend(weights_of(&tower.program, SyntheticFormat::Bf16));
            config.fields.extend(placeholders::token_ids());
        }
        let values = |weight: &Weight| weight.shape.iter().map(|&size| size as f64).product::<f64>();
        if let Some(Weight { name, shape, .. }) =
            weights.iter().find(|&weight| values(weight) > MAX_TENSOR_VALUES)
        {
            return Err(config.wrong(format!("{name} would have the impossible shape {shape:?}")));
        }
        if format == SyntheticFormat::Nf4 {
            let head = Some(&program.head_weight().name).filter(|&name| *name != program.embedding.name);
            let mut skipped = vec![head.map_or("lm_head", |name| companions::module(name))];
            skipped.extend(tower.as_ref().map(|_| model::TOWER_PREFIX.trim_end_matches('.')));
            let quantization = companions::quantization_config(Compression::FourBit, Float::Bf16, &skipped);
            config.fields.insert("quantization_config".into(), quantization);
        }
        if format == SyntheticFormat::Mxfp4 {
            config.fields.insert("quantization_config".into(), serde_json::json!({"quant_method": "mxfp4"}));
        }
        Ok(Self {
            config: config.fields,
            shards: Shard::cut(weights, Weight::entries),
            patch_side: tower.map(|tower| tower.patch_side),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(Shard::file_bytes).sum()
    }

    /// The same seed gives the same bytes, on any number of cores. With none, the weights are holes in the files.
    pub fn write(&self, folder: &Path, seed: Option<u64>, watcher: &Watcher) -> Result<()> {
        fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        if fs::read_dir(folder).map_err(Error::io("read", folder))?.next().is_some() {
            return Err(Error::InvalidInput(format!("{} is not empty; name a new folder", folder.display())));
        }
        work::check_space(
            folder,
            seed.map_or(0, |_| self.bytes()) + MIB,
            "make room, or write fewer --layers",
        )?;
        let work = watcher.begin("writing", self.bytes());
        let mut random = seed.map(Random::new);
        for shard in &self.shards {
            let mut out = shard.create(folder)?;
            for weight in &shard.weights {
                match (&mut random, &weight.fill) {
                    (Some(random), _) => write_weight(&mut out, weight, random, &work)?,
                    (None, Fill::Nf4(_)) => {
                        let none = NestedScales { codes: Vec::new(), scales: Vec::new(), offset: 0.0 };
                        companions::write_nf4(&mut out, &weight.name, &weight.shape, Float::Bf16, &none)?;
                    }
                    (None, _) => {}
                }
            }
            out.finish()?;
        }
        // The index comes last, since it makes the folder a model.
        let last = [("config.json", self.config.clone().into()), (shard::INDEX, shard::index(&self.shards))];
        let mut files = placeholders::files(self.patch_side).into_iter().chain(last);
        files.try_for_each(|(name, value)| work::write_new(&folder.join(name), &work::json_bytes(&value)))
    }
}

fn find_config(model: &str) -> Result<Config> {
    let path = Path::new(model);
    let presets = presets();
    match presets.get(model) {
        Some(preset) => Ok(Config::new(path, preset.as_object().cloned().unwrap_or_default())),
        None if path.is_file() => Config::read(path),
        None => Err(Error::InvalidInput(format!(
            "{model} is neither a config file nor one of the presets {}",
            Vec::from_iter(presets.keys().cloned()).join(", ")
        ))),
    }
}

fn set_layers(config: &mut Map<String, Value>, layers: usize) {
    let name = if config.contains_key("num_layers") { "num_layers" } else { "num_hidden_layers" };
    config.insert(name.into(), layers.into());
    // Even a few layers then show each kind.
    for (field, most) in
        [("first_k_dense_replace", 1), ("num_kv_shared_layers", layers.saturating_sub(2).min(2))]
    {
        if let Some(count) = config.get_mut(field).filter(|count| count.as_u64() > Some(most as u64)) {
            *count = most.into();
        }
    }
    if let Some(Value::Array(numbers)) = config.get_mut("ple_layer_ids") {
        numbers
            .iter_mut()
            .filter(|number| number.as_u64() >= Some(layers as u64))
            .for_each(|number| *number = 1.into());
    }
    let shared = config.get("num_kv_shared_layers").and_then(Value::as_u64).unwrap_or(0);
    if let Some(Value::Array(types)) = config.get_mut("layer_types") {
        let mut kept: Vec<_> = types.iter().cycle().take(layers).cloned().collect();
        // Even two layers show both kinds.
        let lost = types.iter().find(|kind| !kept.contains(kind));
        if let (Some(kind), [_, .., last]) = (lost, &mut kept[..]) {
            *last = kind.clone();
        }
        // Layers that share caches need each kind before them too.
        if let Some(last) = types.last().filter(|_| shared > 0) {
            kept[1] = last.clone();
        }
        *types = kept;
    }
}

/// Each matrix keeps its input's size, so the residual stream grows only as the root of the depth.
fn weights_of(program: &Program, format: SyntheticFormat) -> Vec<Weight> {
    let head = &program.head_weight().name;
    let matrices = program.matrices.iter().chain(&program.experts).map(|matrix| {
        let size = (matrix.cols() as f32).sqrt().recip();
        let fill = match format {
            _ if matrix.name == *head => Fill::Bf16(HEAD_GAIN * size),
            SyntheticFormat::Nf4 if !matrix.is_sensitive => Fill::Nf4(size),
            SyntheticFormat::Mxfp4 if matrix.row_axes == 2 => Fill::Mxfp4(size),
            _ => Fill::Bf16(size),
        };
        (matrix, fill)
    });
    let vectors = program.vectors.iter().map(|(vector, transform)| (vector, Fill::Vector(*transform)));
    // Fused projections and a tied embedding are named more than once.
    let mut seen = HashSet::new();
    vectors
        .chain(matrices)
        .chain([(&program.embedding, Fill::Bf16(1.0))])
        .chain(program.lookups.iter().map(|lookup| (&lookup.table, Fill::Bf16(1.0 / lookup.scale))))
        .filter(|(weight, _)| seen.insert(&weight.name))
        .map(|(weight, fill)| Weight {
            name: weight.name.clone(),
            shape: weight.stored_shape.iter().map(|&size| size.into()).collect(),
            fill,
        })
        .collect()
}

fn write_weight(out: &mut ShardWriter, weight: &Weight, random: &mut Random, work: &Work) -> Result<()> {
    let name = &weight.name;
    let values = weight.shape.iter().product::<u64>();
    match weight.fill {
        Fill::Vector(transform) => {
            // The NF4 table's mean is not zero. Norms of both signs keep layers from amplifying that.
            let value = |noise: f32| {
                let value = noise.signum() * 0.75 + noise * 0.5;
                bf16::from_f32(if transform == Transform::PlusOne { value - 1.0 } else { value })
            };
            let bytes: Vec<u8> = (0..values).flat_map(|_| value(random.signed()).to_le_bytes()).collect();
            out.write(name, 0, &bytes)
        }
        Fill::Bf16(size) => {
            // A random sign and 256 steps up from `least` span a factor of 4, with this mean square.
            let least = u64::from(bf16::from_f32(size / (35.0f32 / 6.0).sqrt()).to_bits());
            let four_values = |bits| (bits & 0x80ff_80ff_80ff_80ff) + least * 0x0001_0001_0001_0001;
            write_noise(out, name, 2 * values, random.bits(), work, four_values)
        }
        Fill::Mxfp4(size) => {
            /// The root mean square of the sixteen values.
            const CODE_SIZE: f32 = 2.93;
            let [codes, scales] = weight.mxfp4_names();
            write_noise(out, &codes, values / 2, random.bits(), work, |bits| bits)?;
            // Each block has one of the two nearest powers of two.
            let least = (127.0 + (size / CODE_SIZE).log2()) as u64;
            const BYTES: u64 = 0x0101_0101_0101_0101;
            write_noise(out, &scales, values / 32, random.bits(), work, |bits| (bits & BYTES) + least * BYTES)
        }
        Fill::Nf4(size) => {
            write_noise(out, name, values.div_ceil(2), random.bits(), work, |bits| bits)?;
            let mean_square = NF4_TABLE.iter().map(|value| value * value).sum::<f32>() / 16.0;
            let offset = size / mean_square.sqrt();
            let mut codes = vec![0; values.div_ceil(BLOCK as u64) as usize];
            random.fill(&mut codes);
            let scales =
                codes.chunks(NESTED_BLOCK).map(|_| offset * (0.5 + 0.25 * random.signed())).collect();
            work.advance(codes.len() as u64)?;
            companions::write_nf4(
                out,
                name,
                &weight.shape,
                Float::Bf16,
                &NestedScales { codes, scales, offset },
            )
        }
    }
}

fn write_noise(
    out: &ShardWriter,
    name: &str,
    bytes: u64,
    seed: u64,
    work: &Work,
    shape: impl Fn(u64) -> u64 + Sync,
) -> Result<()> {
    (0..bytes.div_ceil(MIB)).into_par_iter().try_for_each(|piece| {
        let mut random = Random::new(seed ^ piece);
        let length = MIB.min(bytes - piece * MIB);
        let words: Vec<u64> = (0..length.div_ceil(8)).map(|_| shape(random.bits()).to_le()).collect();
        out.write(name, piece * MIB, &bytemuck::cast_slice(&words)[..length as usize])?;
        work.advance(length)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn presets_have_the_real_models_bytes() {
        // Qwen3.8's are those of the text model and the tower.
        for (preset, nf4_bytes, bf16_bytes) in [
            ("llama-3.1-70b", 39_517_719_552, 141_107_412_992),
            ("qwen3-8b", 6_073_317_120, 16_381_470_720),
            ("qwen3.8-27b", 17_653_124_736 + 921_460_192, 53_791_996_928 + 921_460_192),
        ] {
            let bytes = |format| -> u64 {
                let shards = Synthetic::new(preset, Some(format), None).unwrap().shards;
                let entries = shards.iter().flat_map(|shard| &shard.entries);
                entries.filter(|entry| !entry.is_text).map(Entry::bytes).sum()
            };
            assert_eq!([SyntheticFormat::Nf4, SyntheticFormat::Bf16].map(bytes), [nf4_bytes, bf16_bytes]);
        }
    }

    #[test]
    fn two_layers_of_a_hybrid_are_one_of_each_kind() {
        let config = Synthetic::new("qwen3.8-27b", None, Some(2)).unwrap().config;
        assert_eq!(config["text_config"]["layer_types"], json!(["linear_attention", "full_attention"]));
    }
}
