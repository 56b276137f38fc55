//! Planners for models whose weights do not exist, for tests.

use std::{path::Path, sync::Arc};

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{machine::Machine, planner::Planner, settings::Settings};
use crate::{
    checkpoint::{Config, Source, Span, Tensor, Tensors},
    model::{self, Weights},
    program::Program,
    quant::Format,
    size::GIB,
};

/// The program's tensors, of which only the vectors and the first tokens' embeddings can be read, as zeros.
/// The head stays BF16.
fn imagine(program: &Program, format: Format) -> Tensors {
    let source = Arc::new(Source::Memory(vec![0; 32 << 20]));
    let mut tensors = Vec::new();
    let mut add = |name: String, dtype: Dtype, shape: &[u64]| {
        let bytes = shape.iter().product::<u64>() * dtype.bitsize() as u64 / 8;
        let span = Span { source: source.clone(), offset: 0, bytes };
        tensors.push(Tensor { block: None, name, dtype, shape: shape.into(), span });
    };
    let (head, linears) = program.matrices.split_last().unwrap();
    let plain = program.vectors.iter().map(|vector| &vector.0).chain([head, &program.embedding]);
    for (weight, format) in
        plain.map(|w| (w, Format::Bf16)).chain(linears.iter().chain(&program.experts).map(|w| (w, format)))
    {
        let name = &weight.name;
        let shape = Vec::from_iter(weight.stored_shape.iter().map(|&n| u64::from(n)));
        let count: u64 = shape.iter().product();
        match format {
            Format::Block(_) => unreachable!("safetensors has no blocks"),
            Format::F32 => add(name.clone(), Dtype::F32, &shape),
            Format::F16 | Format::Bf16 => add(name.clone(), Dtype::BF16, &shape),
            Format::Int8 => {
                add(name.clone(), Dtype::I8, &shape);
                add(name.replace(".weight", ".SCB"), Dtype::F32, &shape[..1]);
            }
            Format::Fp8 => {
                add(name.clone(), Dtype::F8_E4M3, &shape);
                add(
                    format!("{name}_scale_inv"),
                    Dtype::BF16,
                    &[shape[0].div_ceil(128), shape[1].div_ceil(128)],
                );
            }
            Format::Nf4 | Format::Nf4Nested => {
                let scale = if format == Format::Nf4 { Dtype::F32 } else { Dtype::U8 };
                add(name.clone(), Dtype::U8, &[count.div_ceil(2), 1]);
                add(format!("{name}.quant_state.bitsandbytes__nf4"), Dtype::U8, &[1]);
                add(format!("{name}.quant_map"), Dtype::F32, &[16]);
                add(format!("{name}.absmax"), scale, &[count.div_ceil(64)]);
                add(format!("{name}.nested_quant_map"), Dtype::F32, &[256]);
                add(format!("{name}.nested_absmax"), Dtype::F32, &[count.div_ceil(64 * 256)]);
            }
        }
    }
    Tensors::imagined(tensors)
}

pub fn planner(config: Value, format: Format, vram_bytes: u64) -> Planner {
    let config = Config::new(Path::new("config.json"), serde_json::from_value(config).unwrap());
    let program = model::program(&config, &|_| false).unwrap();
    let weights = Weights::find(&program, &imagine(&program, format)).unwrap();
    let machine = Machine {
        vram_bytes,
        host_bytes: 64 * GIB,
        max_binding_bytes: GIB,
        backend_bytes: 58_112,
        ..Machine::from_figures(0, None, u64::MAX)
    };
    Planner::new(program, weights, Settings::default(), machine)
}

pub fn qwen_27b(vram_bytes: u64) -> Planner {
    let config = json!({
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 5120, "intermediate_size": 17_408,
        "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_num_value_heads": 48, "linear_value_head_dim": 128,
    });
    planner(config, Format::Nf4Nested, vram_bytes)
}

pub fn llama_70b(vram_bytes: u64) -> Planner {
    let config = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    });
    planner(config, Format::Nf4Nested, vram_bytes)
}

pub fn qwen_30b_a3b(vram_bytes: u64) -> Planner {
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    planner(config, Format::Nf4Nested, vram_bytes)
}
