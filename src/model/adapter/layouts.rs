//! Rearranges factors as the base model's own matrices are rearranged.

use super::factors::{Factors, FactorsByModule, Loaded, expect_shape};
use crate::{
    checkpoint::{Config, LatentSizes, Tensor},
    error::Result,
};

pub fn follow_base(all: &mut FactorsByModule, config: &Config) -> Result<()> {
    for (module, factors) in std::mem::take(all) {
        if let Some(attention) = module.strip_suffix("kv_b_proj") {
            all.extend(
                ["k_b_proj", "v_b_proj"]
                    .map(|name| format!("{attention}{name}"))
                    .into_iter()
                    .zip(latent(&factors, config)?),
            );
        } else if config.is_gguf {
            all.extend(as_in_gguf(&module, factors, config)?);
        } else {
            all.insert(module, factors);
        }
    }
    Ok(())
}

/// For each head: the transpose of the keys' part, in which the factors change places, and the values' part.
fn latent(factors: &Factors, config: &Config) -> Result<[Factors; 2]> {
    let LatentSizes { heads, latent, key, value } = LatentSizes::read(config)?;
    let rank = factors.rank;
    if let Some(magnitudes) = &factors.magnitudes {
        return Err(magnitudes
            .fault("is DoRA on latent attention, which is not implemented; merge the adapter with PEFT"));
    }
    expect_shape(&factors.down, [rank, latent])?;
    expect_shape(&factors.up, [heads * (key + value), rank])?;
    let (down, up) = (Loaded::read(&factors.down)?, Loaded::read(&factors.up)?);
    let keys = Factors {
        down: up.pick([heads * rank, key], |row, col| [row / rank * (key + value) + col, row % rank]),
        up: down.pick([heads * latent, rank], |row, col| [col, row % latent]),
        ..factors.clone()
    };
    let values = Factors {
        down: down.pick([heads * rank, latent], |row, col| [row % rank, col]),
        up: up.pick([heads * value, rank], |row, col| [row / value * (key + value) + key + row % value, col]),
        ..factors.clone()
    };
    Ok([keys, values])
}

impl Factors {
    /// With these of its `total` outputs, in this order.
    fn with_outputs(&self, total: u32, order: impl Iterator<Item = u32>) -> Result<Self> {
        expect_shape(&self.up, [total, self.rank])?;
        let order = Vec::from_iter(order);
        let pick = |tensor: &Tensor| -> Result<Tensor> {
            let loaded = Loaded::read(tensor)?;
            Ok(loaded.pick([order.len() as u32, loaded.shape()[1]], |row, col| [order[row as usize], col]))
        };
        Ok(Self {
            up: pick(&self.up)?,
            magnitudes: self.magnitudes.as_ref().map(pick).transpose()?,
            ..self.clone()
        })
    }
}

/// The places of `outer` runs of `inner` runs of `width` values, when the two kinds of run change places.
fn swapped(outer: u32, inner: u32, width: u32) -> impl Iterator<Item = u32> {
    (0..outer * inner * width)
        .map(move |place| (place / width % outer * inner + place / width / outer) * width + place % width)
}

/// What llama.cpp's converter makes of a module.
fn as_in_gguf(module: &str, factors: Factors, config: &Config) -> Result<Vec<(String, Factors)>> {
    let family: String = config.require("model_type")?;
    let (parent, name) = module.rsplit_once('.').unwrap_or(("", module));
    let is_like_llama = ["llama", "mistral", "mixtral"].contains(&&*family);
    let changed = match name {
        "q_proj" | "k_proj" if is_like_llama => {
            let heads = config.size("num_attention_heads")?;
            let heads = if name == "k_proj" { config.size_or("num_key_value_heads", heads)? } else { heads };
            let width = config.size("head_dim")?;
            let order =
                (0..heads).flat_map(|head| swapped(2, width / 2, 1).map(move |place| head * width + place));
            factors.with_outputs(heads * width, order)?
        }
        "index_qk_proj" => {
            let width = config.size("indexer_head_dim")?;
            let queries = config.size("indexer_n_heads")? * width;
            let part =
                |name, rows| Ok((format!("{parent}.{name}"), factors.with_outputs(queries + width, rows)?));
            return [part("q_proj", 0..queries), part("k_proj", queries..queries + width)]
                .into_iter()
                .collect();
        }
        _ if parent.ends_with("linear_attn") => {
            return delta_net(parent, name, factors, config, family == "qwen3_next");
        }
        _ => factors,
    };
    Ok(vec![(module.to_owned(), changed)])
}

fn delta_net(
    parent: &str,
    name: &str,
    factors: Factors,
    config: &Config,
    is_next: bool,
) -> Result<Vec<(String, Factors)>> {
    let key_heads = config.size("linear_num_key_heads")?;
    let value_heads = config.size("linear_num_value_heads")?;
    let key_width = config.size("linear_key_head_dim")?;
    let value_width = config.size("linear_value_head_dim")?;
    let [keys, values] = [key_heads * key_width, value_heads * value_width];
    let tiled = |width| swapped(key_heads, value_heads / key_heads, width);
    let changed = match name {
        "in_proj_qkvz" => {
            let total = 2 * (keys + values);
            let of_each_head = |first: u32, all: u32| {
                let own = all / key_heads;
                (0..all).map(move |place| place / own * (total / key_heads) + first / key_heads + place % own)
            };
            let inputs =
                of_each_head(0, keys).chain(of_each_head(keys, keys)).chain(of_each_head(2 * keys, values));
            return Ok(vec![
                (format!("{parent}.in_proj_qkv"), factors.with_outputs(total, inputs)?),
                (
                    format!("{parent}.in_proj_z"),
                    factors.with_outputs(total, of_each_head(2 * keys + values, values))?,
                ),
            ]);
        }
        _ if is_next => factors,
        "in_proj_qkv" => {
            let order = (0..2 * keys).chain(tiled(value_width).map(|place| 2 * keys + place));
            factors.with_outputs(2 * keys + values, order)?
        }
        "in_proj_z" => factors.with_outputs(values, tiled(value_width))?,
        "in_proj_a" | "in_proj_b" => factors.with_outputs(value_heads, tiled(1))?,
        "out_proj" => {
            expect_shape(&factors.down, [factors.rank, values])?;
            let order = Vec::from_iter(tiled(value_width));
            let down = Loaded::read(&factors.down)?
                .pick([factors.rank, values], |row, col| [row, order[col as usize]]);
            Factors { down, ..factors }
        }
        _ => factors,
    };
    Ok(vec![(format!("{parent}.{name}"), changed)])
}
