//! One file a family: each turns a config and tensor names into a program.

mod blocks;
mod chatglm;
mod experts;
mod glm;
mod leftovers;
mod llama;
mod qwen;
mod qwen3_5;
mod rope;
mod tower;
mod weights;

pub use leftovers::warn_of_unread;
pub use tower::{MERGE, PATCH_FRAMES, TOWER_PREFIX, Tower, tower, tower_config};
pub use weights::{Weights, unknown_token};

use self::blocks::HasTensor;
use crate::{
    checkpoint::{Config, MIN_FP8_BLOCK_COLS, Tensors},
    error::{Error, Result},
    program::Program,
};

type Family = fn(&Config, HasTensor) -> Result<Program>;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("mixtral", llama::mixtral),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("qwen3_moe", llama::qwen3_moe),
    ("qwen3_5", qwen3_5::program),
    ("qwen3_5_text", qwen3_5::program),
    ("qwen3_5_moe", qwen3_5::program),
    ("qwen3_5_moe_text", qwen3_5::program),
    ("qwen", qwen::program),
    ("glm", glm::glm),
    ("glm4", glm::glm4),
    ("chatglm", chatglm::program),
];

pub fn program(config: &Config, has: HasTensor) -> Result<Program> {
    let model_type: String = config.require("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        return Err(
            config.unsupported(format!("the architecture `{model_type}` is not one of {}", known.join(", ")))
        );
    };
    check_task(config)?;
    check_quantization(config)?;
    family(config, has)
}

/// The program for these tensors, none of whose layers it may leave out.
pub fn program_for(config: &Config, tensors: &Tensors) -> Result<Program> {
    let mut program = program(config, &|name| tensors.find(name).is_some())?;
    program.ropes.iter_mut().try_for_each(|rope| rope::apply_stored_divisors(rope, tensors))?;
    leftovers::check_depth(config, &program, tensors)?;
    Ok(program)
}

/// The names of an MTP head's tensors start so.
pub const MTP_PREFIX: &str = "mtp.";

/// The multi-token prediction head that goes with `model`.
pub fn mtp_program(config: &Config, model: &Program, head_rows: u32, has: HasTensor) -> Result<Program> {
    match config.require::<String>("model_type")?.as_str() {
        family if family.starts_with("qwen3_5") => qwen3_5::mtp_program(config, model, head_rows, has),
        other => Err(Error::Unsupported(format!(
            "a `{other}` model has no MTP head; use --draft ngram, or name a small model"
        ))),
    }
}

/// A classifier or a reward model has its family's model type, but generates no text.
fn check_task(config: &Config) -> Result<()> {
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    match classes.iter().find(|class| {
        ["Classification", "QuestionAnswering", "Reward"].iter().any(|task| class.contains(task))
    }) {
        Some(class) => Err(config.unsupported(format!("the architecture `{class}` does not generate text"))),
        None => Ok(()),
    }
}

fn check_quantization(config: &Config) -> Result<()> {
    let Some(quantization) = config.section("quantization_config")? else { return Ok(()) };
    // Early bitsandbytes configs name no method; MLX's give only `bits`.
    let unnamed = if quantization.fields.contains_key("bits") { "mlx" } else { "bitsandbytes" };
    match quantization.get::<String>("quant_method")?.as_deref().unwrap_or(unnamed) {
        "bitsandbytes" => Ok(()),
        "fp8" => {
            quantization.only("fmt", &["e4m3".into()])?;
            match quantization.get::<[u32; 2]>("weight_block_size")? {
                Some(block) if !block.iter().all(|side| side.is_power_of_two()) || block[1] < MIN_FP8_BLOCK_COLS => {
                    Err(config.unsupported(format!(
                        "FP8 blocks are {block:?}, but Sluice implements powers of two, at least {MIN_FP8_BLOCK_COLS} wide"
                    )))
                }
                _ => Ok(()),
            }
        }
        method => Err(Error::Unsupported(format!(
            "this model's quantization, `{method}`, is not implemented; use a bitsandbytes copy of it (often named \
             ...-bnb-4bit), or the 16-bit original with --compression 4bit"
        ))),
    }
}
