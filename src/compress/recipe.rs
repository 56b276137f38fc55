//! Decides what a compressed copy holds: each tensor's treatment, and the config that describes it.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;
use serde_json::Value;

use super::{
    companions,
    compression::Compression,
    convert::{Conversion, Treatment},
    shard::Shard,
};
use crate::{
    checkpoint::{Config, Encoding, FileReader, Tensors},
    error::{Error, Result},
    model,
    program::Weight,
};

pub struct Recipe {
    /// Tells this copy from others of the same model.
    pub kind: String,
    pub shards: Vec<Shard<Conversion>>,
    /// A head on its own is no model, and has none.
    pub config: Option<Value>,
}

impl Recipe {
    pub fn whole(
        config: &Config,
        tensors: &Tensors,
        compression: Compression,
        with_head: bool,
    ) -> Result<Self> {
        let program = model::program_for(config, tensors)?;
        let head = program.head_weight();
        let head_name = head_name(config, tensors)?;
        let carried = tensors.iter().map(|tensor| Conversion {
            name: tensor.name.clone(),
            source: tensor.clone(),
            treatment: Treatment::Carry,
        });
        let mut all: BTreeMap<_, _> = carried.map(|one| (one.name.clone(), one)).collect();
        let mut put = |one: Conversion| all.insert(one.name.clone(), one);
        let matrices = program.matrices.iter().chain(&program.experts);
        let (spared, layers): (Vec<_>, Vec<_>) =
            matrices.partition(|matrix| matrix.is_sensitive || matrix.name == head.name);
        for matrix in layers {
            if is_quantized(tensors, matrix)? {
                return Err(already_quantized());
            }
            put(quantized(tensors, matrix, compression)?);
        }
        for weight in
            program.vectors.iter().map(|(vector, _)| vector).chain([&program.embedding]).chain(spared)
        {
            let treatment = Treatment::Check(tensors.floats(&weight.name, &weight.stored_shape)?.1);
            put(Conversion {
                name: weight.name.clone(),
                source: tensors.get(&weight.name)?.clone(),
                treatment,
            });
        }
        let mut fields = Value::from(config.fields.clone());
        if with_head {
            put(Conversion { name: head_name.clone(), ..quantized(tensors, head, compression)? });
            fields["tie_word_embeddings"] = false.into();
            if let Some(text) = fields.get_mut("text_config").filter(|text| text.is_object()) {
                text["tie_word_embeddings"] = false.into();
            }
        }
        let mut skipped = skipped_modules(&all, &program.embedding.name);
        skipped.extend((!with_head).then(|| companions::module(&head_name)));
        let float = tensors.floats(&head.name, &head.stored_shape)?.1;
        fields["quantization_config"] =
            companions::quantization_config(compression, float, &Vec::from_iter(skipped));
        Ok(Self {
            kind: format!("{}{}", compression.name(), if with_head { "-with-head" } else { "" }),
            shards: Shard::cut(all.into_values().collect(), Conversion::entries),
            config: Some(fields),
        })
    }

    /// In 8 bits beside 8-bit layers, and otherwise in 4. `None` if the head is quantized already.
    pub fn head_only(config: &Config, tensors: &Tensors) -> Result<Option<Self>> {
        let program = model::program_for(config, tensors)?;
        if is_quantized(tensors, program.head_weight())? {
            return Ok(None);
        }
        let is_int8 =
            tensors.iter().any(|tensor| tensor.dtype == Dtype::I8 && tensor.shape.last() > Some(&1));
        let compression = if is_int8 { Compression::EightBit } else { Compression::FourBit };
        let head = quantized(tensors, program.head_weight(), compression)?;
        Ok(Some(Self {
            kind: format!("{}-head-only", compression.name()),
            shards: Shard::cut(
                vec![Conversion { name: head_name(config, tensors)?, ..head }],
                Conversion::entries,
            ),
            config: None,
        }))
    }
}

pub fn already_quantized() -> Error {
    Error::InvalidInput(
        "this model is quantized already; give the 16-bit original, or to run this one leave out --compression \
         (--compress-head works without it)"
            .into(),
    )
}

/// The name under which the family looks for a head of its own, even if this one is tied.
fn head_name(config: &Config, tensors: &Tensors) -> Result<String> {
    let program = model::program(config, &|name| name == "lm_head.weight" || tensors.find(name).is_some())?;
    Ok(program.head_weight().name.clone())
}

fn is_quantized(tensors: &Tensors, matrix: &Weight) -> Result<bool> {
    let stored =
        tensors.matrix(&matrix.name, &matrix.stored_shape, matrix.row_axes, &mut FileReader::default())?;
    Ok(!matches!(stored.encoding, Encoding::Float(_)))
}

fn quantized(tensors: &Tensors, matrix: &Weight, compression: Compression) -> Result<Conversion> {
    let float = tensors.floats(&matrix.name, &matrix.stored_shape)?.1;
    Ok(Conversion {
        name: matrix.name.clone(),
        source: tensors.get(&matrix.name)?.clone(),
        treatment: Treatment::Quantize(compression, float),
    })
}

/// For each matrix left as it is, the outermost module around it that holds nothing quantized.
fn skipped_modules<'a>(all: &'a BTreeMap<String, Conversion>, embedding: &str) -> BTreeSet<&'a str> {
    let modules = |name: &'a str| name.match_indices('.').map(move |(end, _)| &name[..end]);
    let quantized = all.values().filter(|one| matches!(one.treatment, Treatment::Quantize(..)));
    let touched: BTreeSet<_> = quantized.flat_map(|one| modules(&one.name)).collect();
    all.values()
        .filter(|one| one.source.shape.len() == 2 && one.name != embedding)
        .filter_map(|one| modules(&one.name).find(|module| !touched.contains(module)))
        .collect()
}
