//! The shader templates, and their expansion.

use std::sync::LazyLock;

use minijinja::{Environment, UndefinedBehavior, syntax::SyntaxConfig};

use crate::{
    error::{Error, Result},
    quant::BlockType,
};

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../../shaders/", $name)))),*] };
}

pub const SHADERS: &[(&str, &str)] = embed![
    "attention.wgsl",
    "attention_merge.wgsl",
    "cache_store.wgsl",
    "causal_conv.wgsl",
    "common/activations.wgsl",
    "common/cache.wgsl",
    "common/chains.wgsl",
    "common/combine.wgsl",
    "common/product.wgsl",
    "common/reduce.wgsl",
    "common/rows.wgsl",
    "common/tile.wgsl",
    "decode/bf16.wgsl",
    "decode/blocks.wgsl",
    "decode/blocks/grids.wgsl",
    "decode/blocks/linear.wgsl",
    "decode/blocks/tables.wgsl",
    "decode/f16.wgsl",
    "decode/f32.wgsl",
    "decode/four_bit.wgsl",
    "decode/fp8.wgsl",
    "decode/int8.wgsl",
    "decode/lookup.wgsl",
    "delta_rule.wgsl",
    "dequantize.wgsl",
    "gelu.wgsl",
    "index_scores.wgsl",
    "index_select.wgsl",
    "layer_norm.wgsl",
    "logit_summary.wgsl",
    "map.wgsl",
    "matmul.wgsl",
    "matvec.wgsl",
    "mix_rows.wgsl",
    "peak.wgsl",
    "receipt.wgsl",
    "rms_norm.wgsl",
    "rotary.wgsl",
    "route.wgsl",
];

/// WGSL has no preprocessor, and drivers disagree on which loops to unroll. So shaders use
/// `#if`, `#for` and `#include` lines and `${...}` values, which Jinja expands.
static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    let syntax = SyntaxConfig::builder()
        .line_statement_prefix("#")
        .variable_delimiters("${", "}")
        .keep_trailing_newline(true)
        .build();
    templates.set_syntax(syntax.expect("the delimiters are distinct"));
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    for kind in BlockType::ALL {
        templates.add_global(kind.name(), kind as u32);
    }
    templates.set_loader(|name| {
        Ok(SHADERS.iter().find(|shader| shader.0 == name).map(|shader| shader.1.to_owned()))
    });
    templates
});

/// A shader with a value for each of its template's parameters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub shader: &'static str,
    pub parameters: Vec<(&'static str, u32)>,
    /// Values that take the place of some of those if the driver cannot compile it. With them the
    /// shader needs no optional feature, and does the same work in the same workgroups.
    pub baseline: &'static [(&'static str, u32)],
}

impl Variant {
    pub fn new(shader: &'static str, parameters: &[(&'static str, u32)]) -> Self {
        Self { shader, parameters: parameters.to_vec(), baseline: &[] }
    }

    /// With one more of its template's switches on.
    pub fn with(mut self, switch: &'static str) -> Self {
        self.parameters.retain(|parameter| parameter.0 != switch);
        self.parameters.push((switch, 1));
        self
    }

    pub fn as_baseline(&self) -> Self {
        let plain = |&(name, value): &(&'static str, u32)| {
            self.baseline.iter().find(|other| other.0 == name).copied().unwrap_or((name, value))
        };
        Self { parameters: self.parameters.iter().map(plain).collect(), ..*self }
    }

    pub fn wgsl(&self) -> Result<String> {
        let parameters = minijinja::Value::from_pairs(self.parameters.iter().copied());
        (TEMPLATES.get_template(self.shader).and_then(|template| template.render(parameters)))
            .map_err(|error| Error::Device(format!("{} does not expand: {error:#}", self.shader)))
    }
}
