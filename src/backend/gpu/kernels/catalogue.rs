//! Every shader variant that a GPU may run, for tools that compile them without one.

use super::{
    attention,
    choices::{TOKEN_CLASSES, all_candidates, candidates},
    experts, index,
    method::{Method, dequantizer},
    recurrent, rowwise,
};
use crate::{
    backend::{
        gpu::{adapter::CardKind, capabilities::Capabilities, variant::Variant},
        kernel::Mix,
        tables::CacheType,
    },
    program::{AttentionShape, ConvolutionShape, IndexShape},
    quant::Format,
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
    for format in Format::all() {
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
            if method == defaults[0] {
                let variant = method.routed_variant(capabilities, format, 4096);
                entries.push(Entry {
                    name: format!("{name}, routed"),
                    variant,
                    is_default,
                    loop_products: None,
                });
            }
            if is_default && format == Format::Bf16 {
                let variant = method.variant(capabilities, format, 512).with("GROUPED");
                entries.push(Entry {
                    name: format!("{name}, grouped"),
                    variant,
                    is_default,
                    loop_products: None,
                });
            }
            if is_default && format.col_step() == 1 {
                let variant = method.variant(capabilities, format, 4095);
                entries.push(Entry { name: name + ", odd width", variant, is_default, loop_products: None });
            }
        }
    }
    let mut add =
        |name: String, variant| entries.push(Entry { name, variant, is_default: true, loop_products: None });
    let index = IndexShape { heads: 4, width: 128, group: 4, chosen_groups: 512 };
    let plain = [(64, 8, 128), (32, 8, 128), (24, 4, 256), (32, 32, 64), (16, 16, 72), (32, 4, 512)]
        .map(|(heads, kv_heads, head_width)| (AttentionShape::new(heads, kv_heads, head_width), ""));
    let others = [
        (AttentionShape { latent_width: Some(512), ..AttentionShape::new(64, 1, 576) }, " latent"),
        (AttentionShape { index: Some(index), ..AttentionShape::new(24, 2, 256) }, " indexed"),
    ];
    for (shape @ AttentionShape { heads, kv_heads, head_width, .. }, kind) in plain.into_iter().chain(others)
    {
        for (cache_type, suffix) in [(CacheType::F16, ""), (CacheType::Q8, " q8")] {
            let name = format!("attention {heads}/{kv_heads}x{head_width}{kind}{suffix}");
            add(format!("{name} tiled"), attention::variant(&shape, cache_type, true));
            add(name, attention::variant(&shape, cache_type, false));
        }
    }
    add("cache-store".into(), attention::store_variant(CacheType::F16, 2));
    add("cache-store q8".into(), attention::store_variant(CacheType::Q8, 2));
    add("route sigmoid".into(), experts::route_variant(true));
    add("map in place".into(), rowwise::map_variant(true));
    for width in [128, 5120] {
        add(format!("rms-norm {width}"), rowwise::norm_variant("rms_norm.wgsl", capabilities, width));
    }
    add("layer-norm 1152".into(), rowwise::norm_variant("layer_norm.wgsl", capabilities, 1152));
    add("gelu".into(), rowwise::gelu_variant(true));
    add("gelu tanh".into(), rowwise::gelu_variant(false));
    for mix in [Mix::Gather, Mix::Scatter, Mix::Gated, Mix::Sum { chosen: 8 }] {
        add(format!("mix-rows {mix:?}").to_lowercase(), experts::mix_variant(mix));
    }
    for variant in [
        Variant::new("attention_merge.wgsl", &[("GATED", 1)]),
        experts::route_variant(false),
        rowwise::map_variant(false),
        index::scores_variant(&index, CacheType::F16),
        Variant::new("index_select.wgsl", &[]),
        recurrent::convolution_variant(&ConvolutionShape { channels: 1, taps: 4, dilation: 3 }),
        Variant::new("delta_rule.wgsl", &[("KEY_QUADS", 32)]),
        dequantizer(Format::Nf4Nested),
        Variant::new("logit_summary.wgsl", &[]),
        Variant::new("peak.wgsl", &[]),
        Variant::new("receipt.wgsl", &[]),
        rowwise::rotary_variant(true),
    ] {
        add(variant.shader.trim_end_matches(".wgsl").replace('_', "-"), variant);
    }
    entries
}
