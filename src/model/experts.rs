//! The mixture-of-experts block, in its per-expert and fused layouts.

use super::blocks::{self, HasTensor, Linear, Norm};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{Builder, Combine, Op, RESIDUAL, Weight},
};

/// Over all layers. The largest real models have a quarter of this.
const MAX_EXPERTS: u64 = 1 << 17;
/// The router's workgroup has a thread for each. Real models choose up to 10.
const MAX_CHOSEN: u32 = 64;

#[derive(Clone, Copy)]
pub struct Experts {
    count: u32,
    chosen: u32,
    width: u32,
    renormalize: bool,
    /// That of an expert which every row goes through, behind a gate.
    pub shared_width: Option<u32>,
    pub has_mixtral_names: bool,
}

impl Experts {
    pub fn read(config: &Config, width_field: &str, renormalize: bool) -> Result<Self> {
        let is_renamed = config.fields.contains_key("num_local_experts");
        let count = config.size(if is_renamed { "num_local_experts" } else { "num_experts" })?;
        let chosen = config.size("num_experts_per_tok")?;
        let width = config.size(width_field)?;
        let layers = blocks::layer_count(config, "num_hidden_layers")? as u64;
        let rows = u64::from(count) * u64::from((2 * width).max(config.size("hidden_size")?));
        if chosen > count || u64::from(count) * layers > MAX_EXPERTS || rows > u32::MAX.into() {
            let problem = format!("choosing {chosen} of {count} experts, {width} wide, in {layers} layers");
            return Err(config.wrong(format!("{problem} is impossible")));
        }
        if chosen > MAX_CHOSEN {
            return Err(config.unsupported(format!(
                "a token chooses {chosen} experts, but Sluice implements up to {MAX_CHOSEN}"
            )));
        }
        Ok(Self { count, chosen, width, renormalize, shared_width: None, has_mixtral_names: false })
    }

    /// The second half of a layer.
    pub fn stage(&self, b: &mut Builder, layer: &str, norm: Norm, has: HasTensor) {
        let is_original = self.has_mixtral_names && !has(&format!("{layer}.mlp.gate.weight"));
        let module = format!("{layer}.{}", if is_original { "block_sparse_moe" } else { "mlp" });
        let hidden = b.hidden();
        let input = b.kept("routed", hidden);
        let scores = b.kept("scores", self.count);
        let norm_module = format!("{layer}.post_attention_layernorm");
        norm.onto(b, &norm_module, hidden, RESIDUAL, input, Combine::Replace);
        let sensitive = |name, rows| Weight {
            is_sensitive: true,
            ..Weight::whole(format!("{module}.{name}.weight"), &[rows, hidden])
        };
        b.linear(input, sensitive("gate", self.count), None, scores, Combine::Replace);

        if let Some(width) = self.shared_width {
            let linear = |name| Linear::new(format!("{module}.shared_expert.{name}_proj"), false);
            let inner = blocks::gated_mlp(b, input, &[linear("gate"), linear("up")], width);
            let output = linear("down").apply(b, inner, "expert", hidden);
            let gate = b.activation("gate", 1);
            b.linear(input, sensitive("shared_expert_gate", 1), None, gate, Combine::Replace);
            b.push(Op::AddGated { input: output, gate, output: RESIDUAL });
        }
        let is_fused = has(&format!("{module}.experts.gate_up_proj"));
        let experts = (0..self.count).map(|expert| match is_fused {
            true => self.fused(&module, expert, hidden),
            false => self.separate(&module, expert, hidden),
        });
        b.route(input, scores, experts.collect(), self.chosen, self.renormalize);
    }

    fn separate(&self, module: &str, expert: u32, hidden: u32) -> [Weight; 3] {
        let [gate, up, down] =
            if self.has_mixtral_names { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        let weight =
            |name, shape: [u32; 2]| Weight::whole(format!("{module}.experts.{expert}.{name}.weight"), &shape);
        [
            weight(gate, [self.width, hidden]),
            weight(up, [self.width, hidden]),
            weight(down, [hidden, self.width]),
        ]
    }

    fn fused(&self, module: &str, expert: u32, hidden: u32) -> [Weight; 3] {
        let Self { count, width, .. } = *self;
        let part = |name, shape: [u32; 3], place: u32, rows: u32| Weight {
            row_axes: 2,
            rows: place * rows..(place + 1) * rows,
            ..Weight::whole(format!("{module}.experts.{name}"), &shape)
        };
        let stacked = |place| part("gate_up_proj", [count, 2 * width, hidden], place, width);
        [
            stacked(2 * expert),
            stacked(2 * expert + 1),
            part("down_proj", [count, hidden, width], expert, hidden),
        ]
    }
}
