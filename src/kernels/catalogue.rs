//! Every shader variant that a GPU may run, for tools that compile them without one.

use super::{
    attention,
    choices::{TOKEN_CLASSES, all_candidates, candidates},
    gelu,
    method::{Lookup, Method, decoder},
    mix::Mix,
    norm,
};
use crate::{
    checkpoint::Format,
    gpu::{Capabilities, CardKind, Variant},
    program::AttentionShape,
    size::GIB,
};

pub struct Entry {
    pub name: String,
    pub variant: Variant,
    /// It runs without any tuning.
    pub is_default: bool,
    /// The multiply-adds that a thread does in one turn of a product's main loop.
    pub loop_products: Option<u32>,
}

/// As RADV describes it.
pub fn rx6400() -> Capabilities {
    Capabilities {
        kind: CardKind::Discrete,
        subgroups: true,
        subgroup_sizes: (32, 64),
        half: true,
        long_integers: true,
        matrix_side: None,
        timestamps: true,
        mappable_storage: true,
        max_binding_bytes: GIB,
    }
}

pub fn catalogue(capabilities: &Capabilities) -> Vec<Entry> {
    let mut entries = Vec::new();
    for format in Format::ALL {
        let defaults = TOKEN_CLASSES.map(|tokens| candidates(capabilities, format, tokens)[0]);
        for method in all_candidates(capabilities, format) {
            let loop_products = match method {
                Method::Vector { rows, tokens, .. } => Some(rows * tokens * method.group(format)),
                _ => None,
            };
            let name = format!("{} {method}", format.name());
            let is_default = defaults.contains(&method);
            entries.push(Entry {
                name: name.clone(),
                variant: method.variant(capabilities, format, 4096),
                is_default,
                loop_products,
            });
            if is_default {
                let variant = method.variant(capabilities, format, 4095);
                entries.push(Entry { name: name + ", odd width", variant, is_default, loop_products: None });
            }
        }
    }
    let mut add =
        |name: String, variant| entries.push(Entry { name, variant, is_default: true, loop_products: None });
    for (heads, kv_heads, head_width) in
        [(64, 8, 128), (32, 8, 128), (24, 4, 256), (32, 32, 64), (16, 16, 72)]
    {
        let shape = AttentionShape { heads, kv_heads, head_width, window: None };
        add(format!("attention {heads}/{kv_heads}x{head_width}"), attention::variant(&shape, false));
        add(format!("attention {heads}/{kv_heads}x{head_width} tiled"), attention::variant(&shape, true));
    }
    for width in [128, 5120] {
        add(format!("rms-norm {width}"), norm::variant(norm::SHADERS[0], capabilities, width));
    }
    add("layer-norm 1152".into(), norm::variant(norm::SHADERS[1], capabilities, 1152));
    add("gelu".into(), gelu::variant(true));
    add("gelu tanh".into(), gelu::variant(false));
    for mix in Mix::ALL {
        add(format!("mix-rows {mix:?}").to_lowercase(), mix.variant());
    }
    for variant in [
        Variant::new("attention_merge.wgsl", &[("GATED", 1)]),
        Variant::new("cache_store.wgsl", &[]),
        Variant::new("causal_conv.wgsl", &[("TAPS", 4)]),
        Variant::new("delta_rule.wgsl", &[("KEY_QUADS", 32)]),
        Variant::new("dequantize.wgsl", &decoder(Format::Nf4Nested, Lookup::Table, false)),
        Variant::new("logit_summary.wgsl", &[]),
        Variant::new("peak.wgsl", &[]),
        Variant::new("receipt.wgsl", &[]),
        Variant::new("rotary.wgsl", &[]),
    ] {
        add(variant.shader.trim_end_matches(".wgsl").replace('_', "-"), variant);
    }
    entries
}
