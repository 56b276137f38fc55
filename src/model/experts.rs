//! The mixture-of-experts block, in its per-expert and fused layouts.

use super::blocks::{self, HasTensor, Linear, Norm};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{
        ActivationId, Builder, Combine, Gating, MatrixId, Op, RESIDUAL, Routed, Router, Transform, Weight,
    },
};

/// Over all layers. The largest real models have a quarter of this.
const MAX_EXPERTS: u64 = 1 << 17;
/// The router's workgroup has a thread for each. Real models choose up to 10.
const MAX_CHOSEN: u32 = 64;

/// An expert that every row goes through.
#[derive(Clone, Copy)]
pub enum Shared {
    None,
    /// Of this width, behind a gate.
    Gated(u32),
    Plain(u32),
}

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: u32,
    chosen: u32,
    pub width: u32,
    gating: Gating,
    /// How the up projection meets the gate projection.
    gate: Combine,
    pub shared: Shared,
    pub has_mixtral_names: bool,
    /// As it is published.
    is_fused_by_default: bool,
}

impl Experts {
    /// From transformers' usual field names.
    pub fn read(config: &Config, width_field: &str, gating: Gating) -> Result<Self> {
        let names = ["num_local_experts", "n_routed_experts"];
        let count_field = names.into_iter().find(|&name| config.has(name)).unwrap_or("num_experts");
        let count = config.size(count_field)?;
        let chosen =
            config.size(if config.has("top_k_experts") { "top_k_experts" } else { "num_experts_per_tok" })?;
        let width = config.size(width_field)?;
        let layers = blocks::layer_count(config, "num_hidden_layers")? as u64;
        let rows = u64::from(count) * u64::from((2 * width).max(config.size("hidden_size")?));
        let Gating { groups, chosen_groups, .. } = gating;
        let fit_groups =
            count.is_multiple_of(groups) && chosen_groups <= groups && (groups == 1 || count > groups);
        if !fit_groups
            || chosen > count / groups * chosen_groups
            || u64::from(count) * layers > MAX_EXPERTS
            || rows > u32::MAX.into()
        {
            let problem = format!("choosing {chosen} of {count} experts, {width} wide, in {layers} layers");
            let groups = if groups > 1 {
                format!(", from {chosen_groups} of {groups} groups,")
            } else {
                String::new()
            };
            return Err(config.wrong(format!("{problem}{groups} is impossible")));
        }
        let most_experts = if gating.is_sigmoid { Gating::MAX_SIGMOID_EXPERTS } else { u32::MAX };
        for (what, found, most) in [
            ("a token chooses {} experts", chosen, MAX_CHOSEN),
            ("the experts form {} groups", groups, Gating::MAX_GROUPS),
            ("a layer has {} experts", count, most_experts),
        ] {
            if found > most {
                let what = what.replace("{}", &found.to_string());
                return Err(config.unsupported(format!("{what}, but Sluice implements up to {most}")));
            }
        }
        Ok(Self {
            count,
            chosen,
            width,
            gating,
            gate: Combine::Gate,
            shared: Shared::None,
            has_mixtral_names: false,
            is_fused_by_default: false,
        })
    }

    /// Qwen's configs may leave some layers dense.
    pub fn by_layer(self, config: &Config) -> Result<Vec<Option<Self>>> {
        let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
        let step = config.size_or("decoder_sparse_step", 1)? as usize;
        let is_sparse = |layer| (layer + 1) % step == 0 && !dense.contains(&layer);
        Ok((0..blocks::layer_count(config, "num_hidden_layers")?)
            .map(|layer| is_sparse(layer).then_some(self))
            .collect())
    }

    pub fn gated_by(self, gate: Combine) -> Self {
        Self { gate, ..self }
    }

    pub fn fused_by_default(self) -> Self {
        Self { is_fused_by_default: true, ..self }
    }

    /// The second half of a layer.
    pub fn stage(&self, b: &mut Builder, layer: &str, norm: Norm, has: HasTensor) {
        let input = b.kept("routed", b.hidden());
        norm.onto(
            b,
            &format!("{layer}.post_attention_layernorm"),
            b.hidden(),
            RESIDUAL,
            input,
            Combine::Replace,
        );
        self.block(b, layer, [input, RESIDUAL], has);
    }

    /// A layer's `mlp`, from a kept input onto a kept sum.
    pub fn block(&self, b: &mut Builder, layer: &str, [input, sum]: [ActivationId; 2], has: HasTensor) {
        let is_original = self.has_mixtral_names && !has(&format!("{layer}.mlp.gate.weight"));
        let module = format!("{layer}.{}", if is_original { "block_sparse_moe" } else { "mlp" });
        let mut router = self.router(b, input, Linear::new(format!("{module}.gate"), false));
        if self.gating.is_sigmoid {
            let bias = Weight::whole(format!("{module}.gate.e_score_correction_bias"), &[self.count]);
            router.choice_bias = Some(b.vector(bias, Transform::None));
        }
        match self.shared {
            Shared::None => {}
            Shared::Plain(width) => {
                let mlp = blocks::Mlp::new(format!("{module}.shared_experts"), width);
                mlp.onto(b, input, sum, Combine::Add);
            }
            Shared::Gated(width) => {
                let output = b.activation("expert", b.hidden());
                blocks::Mlp::new(format!("{module}.shared_expert"), width).onto(
                    b,
                    input,
                    output,
                    Combine::Replace,
                );
                let gate = Linear::new(format!("{module}.shared_expert_gate"), false)
                    .sensitive()
                    .apply(b, input, "gate", 1);
                b.push(Op::AddGated { input: output, gate, output: sum });
            }
        }
        self.route(b, &format!("{module}.experts"), router, [input, sum], has);
    }

    pub fn router(&self, b: &mut Builder, input: ActivationId, linear: Linear) -> Router {
        let scores = b.kept("scores", self.count);
        linear.sensitive().onto(b, input, scores, Combine::Replace);
        Router {
            scores,
            count: self.count,
            chosen: self.chosen,
            gating: self.gating,
            choice_bias: None,
            factors: None,
        }
    }

    /// With no operations yet.
    pub fn routed(b: &mut Builder, router: Router, [input, sum]: [ActivationId; 2]) -> Routed {
        Routed {
            router,
            input,
            sum,
            ops: Vec::new(),
            first_matrix: 0,
            gathered: b.activation("normed", b.hidden()),
            output: b.activation("expert", b.hidden()),
            closing: Vec::new(),
        }
    }

    /// `module` holds the experts.
    pub fn route(
        &self,
        b: &mut Builder,
        module: &str,
        router: Router,
        ends: [ActivationId; 2],
        has: HasTensor,
    ) {
        let routed = Self::routed(b, router, ends);
        let inner = b.activation("inner", self.width);
        let ops = vec![
            Op::linear(routed.input, MatrixId(0), inner, Combine::Replace),
            Op::linear(routed.input, MatrixId(1), inner, self.gate),
            Op::linear(inner, MatrixId(2), routed.output, Combine::Replace),
        ];
        let hidden = b.hidden();
        let is_fused = has(&format!("{module}.gate_up_proj"))
            || self.is_fused_by_default && !has(&format!("{module}.0.up_proj.weight"));
        let matrices = (0..self.count).flat_map(|expert| match is_fused {
            true => self.fused(module, expert, hidden),
            false => self.separate(module, expert, hidden),
        });
        b.route(Routed { ops, ..routed }, matrices);
    }

    /// Gate, up and down.
    pub fn separate(&self, module: &str, expert: u32, hidden: u32) -> [Weight; 3] {
        let [gate, up, down] =
            if self.has_mixtral_names { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        let weight =
            |name, shape: [u32; 2]| Weight::whole(format!("{module}.{expert}.{name}.weight"), &shape);
        [
            weight(gate, [self.width, hidden]),
            weight(up, [self.width, hidden]),
            weight(down, [hidden, self.width]),
        ]
    }

    fn fused(&self, module: &str, expert: u32, hidden: u32) -> [Weight; 3] {
        let Self { count, width, .. } = *self;
        let stacked = |place| {
            Weight::stack(format!("{module}.gate_up_proj"), [count, 2 * width, hidden]).part(place, width)
        };
        let down = Weight::stack(format!("{module}.down_proj"), [count, hidden, width]).part(expert, hidden);
        [stacked(2 * expert), stacked(2 * expert + 1), down]
    }
}
