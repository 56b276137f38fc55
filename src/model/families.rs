//! Chooses the family that a config names.

use super::{
    blocks::HasTensor, chatglm, deepseek_v3, gemma3, gemma4, glm, glm4_moe, gpt_oss, leftovers, llama,
    ngrams, phi3, quantization, qwen, qwen3_5, qwen4_exp, rope,
};
use crate::{
    checkpoint::{Config, Tensors},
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
    ("qwen3_next", qwen3_5::program),
    ("qwen4_exp", qwen4_exp::program),
    ("qwen4_exp_text", qwen4_exp::program),
    ("qwen", qwen::program),
    ("glm", glm::glm),
    ("glm4", glm::glm4),
    ("glm4_moe", glm4_moe::program),
    ("glm4_moe_lite", deepseek_v3::glm4_moe_lite),
    ("chatglm", chatglm::program),
    ("deepseek_v3", deepseek_v3::deepseek_v3),
    ("kimi_k2", deepseek_v3::deepseek_v3),
    ("kimi_k25", deepseek_v3::deepseek_v3),
    ("gemma3", gemma3::program),
    ("gemma3_text", gemma3::program),
    ("gemma4", gemma4::program),
    ("gemma4_text", gemma4::program),
    ("gemma4_unified", gemma4::program),
    ("gemma4_unified_text", gemma4::program),
    ("gpt_oss", gpt_oss::program),
    ("phi3", phi3::program),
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
    quantization::check(config)?;
    family(config, has)
}

pub fn is_known(model_type: &str) -> bool {
    FAMILIES.iter().any(|(name, _)| *name == model_type)
}

/// The program for these tensors, none of whose layers it may leave out.
pub fn program_for(config: &Config, tensors: &Tensors) -> Result<Program> {
    let mut program = program(config, &|name| tensors.find(name).is_some())?;
    program.ropes.iter_mut().try_for_each(|rope| rope::apply_stored_divisors(rope, tensors))?;
    program.lookups.iter_mut().try_for_each(|lookup| ngrams::apply_stored_hashes(lookup, tensors))?;
    leftovers::check_depth(config, &program, tensors)?;
    Ok(program)
}

/// The names of an MTP head's tensors start so.
pub const MTP_PREFIX: &str = "mtp.";

/// The multi-token prediction head that goes with `model`.
pub fn mtp_program(config: &Config, model: &Program, head_rows: u32, has: HasTensor) -> Result<Program> {
    match config.require::<String>("model_type")?.as_str() {
        family if family.starts_with("qwen3_5") || family == "qwen3_next" => {
            qwen3_5::mtp_program(config, model, head_rows, has)
        }
        other => Err(Error::Unsupported(format!(
            "a `{other}` model has no MTP head that Sluice runs; use --draft ngram, or name a small model"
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
