//! Sorts an adapter's tensors into factors and whole replacements.

use std::collections::BTreeMap;

use super::{
    factors::{Factors, FactorsByModule, expect_shape, key, misfit},
    options::Options,
};
use crate::{
    checkpoint::{Config, Tensor, Tensors},
    error::Result,
    model::families::program_for,
    small_file::REMEDY,
};

/// The key of an embedding's factors, whose `down` has a column for each token.
pub const EMBEDDING: &str = "embedding";
const HEAD: &str = "lm_head.weight";
/// Modules that only pictures or sounds go through have one of these in their names.
const NOT_FOR_TEXT: [&str; 4] = ["vision", "visual", "audio", "multi_modal"];

pub struct Stored {
    pub factors: FactorsByModule,
    pub replacements: Vec<Tensor>,
}

impl Stored {
    pub fn sort(tensors: &[Tensor], options: &Options, sees: bool) -> Result<Self> {
        const ENDINGS: [(&str, usize); 6] = [
            (".lora_A.weight", 0),
            (".lora_B.weight", 1),
            (".lora_embedding_A", 0),
            (".lora_embedding_B", 1),
            (".lora_magnitude_vector", 2),
            (".lora_magnitude_vector.weight", 2),
        ];
        let mut parts = BTreeMap::<&str, [Option<&Tensor>; 3]>::new();
        let mut replacements = Vec::new();
        for tensor in tensors {
            let name = tensor.name.strip_prefix("base_model.model.").unwrap_or(&tensor.name);
            if NOT_FOR_TEXT.iter().any(|word| name.contains(word)) {
                if sees {
                    return Err(
                        tensor.fault("adapts the vision tower, which is not implemented; add --text-only")
                    );
                }
                continue;
            }
            // PEFT stores these beside the tensor that counts, when it is asked to save the embeddings.
            if [".original_module.", ".modules_to_save."].iter().any(|copy| name.contains(copy)) {
                continue;
            }
            tensor.float()?;
            match ENDINGS.iter().find_map(|&(ending, place)| Some((name.strip_suffix(ending)?, place))) {
                Some((module, place)) => parts.entry(module).or_default()[place] = Some(tensor),
                None => replacements.push(tensor.clone()),
            }
        }
        if parts.is_empty() {
            return Err(options
                .config
                .wrong("the adapter's weights hold no LoRA factors for the text model".into()));
        }
        let factors = parts.into_iter().map(|(module, parts)| factors(module, parts, options));
        Ok(Self { factors: factors.collect::<Result<_>>()?, replacements })
    }
}

fn factors(module: &str, parts: [Option<&Tensor>; 3], options: &Options) -> Result<(String, Factors)> {
    let is_matrix = |tensor: &&Tensor| matches!(tensor.shape[..], [1..=0x100_0000, 1..=0x100_0000]);
    let [Some(down), Some(up)] = [parts[0], parts[1]].map(|part| part.filter(is_matrix)) else {
        let present = parts.into_iter().flatten().next().expect("a module has some part");
        return Err(present.fault(format_args!("is not one of a pair of matrices; {REMEDY}")));
    };
    let magnitudes = match (parts[2], options.config.flag("use_dora", false)?) {
        (None, false) => None,
        (Some(lengths), true) if lengths.shape == up.shape[..1] => {
            Some(Tensor { shape: vec![up.shape[0], 1], ..lengths.clone() })
        }
        _ => return Err(up.fault(format_args!("and `use_dora` disagree on its magnitudes; {REMEDY}"))),
    };
    let mut factors = Factors { down: down.clone(), up: up.clone(), magnitudes, rank: 0, scale: 0.0 };
    let wrapped = module.trim_end_matches(".base_layer");
    let module = match wrapped.ends_with(".experts") {
        true => format!("{wrapped}.{}", fused_parameter(&factors, wrapped, module != wrapped, options)?),
        false if down.name.ends_with("embedding_A") && !module.ends_with("per_layer") => EMBEDDING.into(),
        false => module.to_owned(),
    };
    let stored_module =
        down.name.trim_start_matches("base_model.model.").trim_end_matches(".lora_embedding_A");
    // The patterns are matched against whatever PEFT was asked to adapt, which for a router is its parameter.
    let parameter = format!("{module}.weight");
    let adapted = match module.as_str() {
        EMBEDDING => stored_module,
        _ if options.targets(&parameter) => &parameter,
        _ => &module,
    };
    (factors.rank, factors.scale) = options.rank_and_scale(adapted);
    if !wrapped.ends_with(".experts") {
        expect_shape(down, [factors.rank, down.shape[1] as u32])?;
    }
    expect_shape(up, [up.shape[0] as u32, down.shape[0] as u32])?;
    Ok((key(&module), factors))
}

/// PEFT does not name the parameter of fused experts. Of two, it wraps the first more deeply.
fn fused_parameter(
    factors: &Factors,
    module: &str,
    is_inner: bool,
    options: &Options,
) -> Result<&'static str> {
    match ["gate_up_proj", "down_proj"].map(|name| options.targets(&format!("{module}.{name}"))) {
        [false, false] => Err(misfit(&factors.down, "belongs to none of `target_parameters`")),
        [true, has_down] if is_inner || !has_down => Ok("gate_up_proj"),
        _ => Ok("down_proj"),
    }
}

/// Puts whole tensors in the place of the base's, and gives the config that then describes them.
pub fn replace(replacements: Vec<Tensor>, base: &Config, tensors: &mut Tensors) -> Result<Config> {
    let mut config = base.clone();
    if replacements.is_empty() {
        return Ok(config);
    }
    let embedding = tensors.get(&program_for(base, tensors)?.embedding.name)?.clone();
    let names = BTreeMap::from_iter(tensors.iter().map(|tensor| (key(&tensor.name), tensor.name.clone())));
    for tensor in replacements {
        let own = key(&tensor.name.replace(".base_layer.", "."));
        let name = names.get(&own).map(String::as_str).or((own == HEAD).then_some(HEAD));
        let name = name.ok_or_else(|| misfit(&tensor, "replaces a tensor that the model does not have"))?;
        if name == embedding.name {
            // A saved copy of the embedding is no longer tied to the head.
            if !tensor.name.contains(".base_layer.") && tensors.find(HEAD).is_none() {
                tensors.put(Tensor { name: HEAD.into(), ..embedding.clone() });
            }
            let text = config.fields.get_mut("text_config").and_then(|text| text.as_object_mut());
            let vocabulary = tensor.shape.first().copied().into();
            _ = match text {
                Some(text) => text.insert("vocab_size".into(), vocabulary),
                None => config.fields.insert("vocab_size".into(), vocabulary),
            };
        } else if name != HEAD && base.is_gguf {
            return Err(tensor.fault(
                "replaces a tensor that GGUF stores in its own way; use the base model's safetensors",
            ));
        } else if let Some(old) =
            tensors.find(name).filter(|old| name != HEAD && old.shape.len() == 1 && old.shape != tensor.shape)
        {
            return Err(misfit(
                &tensor,
                format_args!("has shape {:?} where {:?} belongs", tensor.shape, old.shape),
            ));
        }
        tensors.put(Tensor { name: name.to_owned(), ..tensor });
    }
    Ok(config)
}
