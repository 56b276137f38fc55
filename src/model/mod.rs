//! One file a family: each turns a config and tensor names into a program.

mod adapter;
mod attention;
mod blocks;
mod chatglm;
mod deepseek_v3;
mod delta_net;
mod experts;
mod families;
mod gemma3;
mod gemma4;
mod glm;
mod glm4_moe;
mod gpt_oss;
mod leftovers;
mod llama;
mod ngrams;
mod phi3;
mod quantization;
mod qwen;
mod qwen3_5;
mod qwen4_exp;
mod rope;
mod tower;
mod weights;

pub use adapter::Adapter;
pub use families::{MTP_PREFIX, is_known, mtp_program, program, program_for};
pub use leftovers::warn_of_unread;
pub use tower::{MERGE, PATCH_FRAMES, TOWER_PREFIX, Tower, tower, tower_config};
pub use weights::{Weights, unknown_token};
