//! The Gated DeltaNet block of Qwen3-Next and its successors.

use super::{
    attention::check_heads,
    blocks::{HasTensor, Linear, Norm},
};
use crate::{
    checkpoint::Config,
    error::Result,
    program::{ActivationId, Builder, Columns, Combine, DeltaShape, Mapping, Op, Transform, Weight},
};

/// The kernels give a workgroup's 64 threads four values each.
const MAX_WIDTH: u32 = 256;

pub struct DeltaNet {
    shape: DeltaShape,
    norm: Norm,
    to_rate: Transform,
    /// How the output meets its gate.
    gate: Combine,
    /// Qwen3-Next's projections give all that belongs to one key head, then to the next.
    is_by_key_head: bool,
}

impl DeltaNet {
    pub fn read(config: &Config, gate: Combine, is_by_key_head: bool) -> Result<Self> {
        let shape = DeltaShape {
            key_heads: config.size_or("linear_num_key_heads", 16)?,
            key_width: config.size_or("linear_key_head_dim", 128)?,
            value_heads: config.size_or("linear_num_value_heads", 32)?,
            value_width: config.size_or("linear_value_head_dim", 128)?,
            taps: config.size_or("linear_conv_kernel_dim", 4)?,
            is_tiled: config.is_gguf && !is_by_key_head,
        };
        config.only("linear_conv_kernel_dim", &[2, 3, 4, 5, 6, 7, 8].map(Into::into))?;
        check_heads(config, shape.value_heads, shape.key_heads, shape.key_width, MAX_WIDTH)?;
        check_heads(config, shape.value_heads, shape.key_heads, shape.value_width, MAX_WIDTH)?;
        let to_rate = if config.is_gguf { Transform::None } else { Transform::NegatedExp };
        Ok(Self { shape, norm: Norm::read(config, "rms_norm_eps", 1e-6)?, to_rate, gate, is_by_key_head })
    }

    /// Gives the heads' outputs, before their projection.
    pub fn apply(&self, b: &mut Builder, module: &str, normed: ActivationId, has: HasTensor) -> ActivationId {
        let shape = self.shape;
        let linear = |name| Linear::new(format!("{module}.{name}"), false);
        let weight = |name, shape: &[u32]| Weight::whole(format!("{module}.{name}"), shape);
        let key_width = shape.key_heads * shape.key_width;
        let value_width = shape.value_heads * shape.value_width;
        let input = b.activation("unconvolved", shape.channels());
        let gate = b.activation("gate", value_width);
        let [strength, decay] = ["strength", "decay"].map(|name| b.activation(name, shape.value_heads));

        if self.is_by_key_head && !has(&format!("{module}.in_proj_qkv.weight")) {
            let parts = [
                (input, 0, key_width),
                (input, key_width, key_width),
                (input, 2 * key_width, value_width),
                (gate, 0, value_width),
            ];
            self.deal_out(b, linear("in_proj_qkvz"), normed, &parts);
        } else {
            linear("in_proj_qkv").onto(b, normed, input, Combine::Replace);
            linear("in_proj_z").onto(b, normed, gate, Combine::Replace);
        }
        if self.is_by_key_head {
            self.deal_out(
                b,
                linear("in_proj_ba"),
                normed,
                &[strength, decay].map(|part| (part, 0, shape.value_heads)),
            );
        } else {
            linear("in_proj_a").onto(b, normed, decay, Combine::Replace);
            linear("in_proj_b").onto(b, normed, strength, Combine::Replace);
        }
        let output = b.activation("mixed", value_width);
        let op = Op::DeltaNet {
            input,
            convolved: b.activation("convolved", shape.channels()),
            decay,
            strength,
            output,
            taps: b.vector(weight("conv1d.weight", &[shape.channels(), 1, shape.taps]), Transform::None),
            decay_rate: b.vector(weight("A_log", &[shape.value_heads]), self.to_rate),
            decay_bias: b.vector(weight("dt_bias", &[shape.value_heads]), Transform::None),
            shape,
        };
        b.push(op);
        self.norm.onto(b, &format!("{module}.norm"), shape.value_width, output, gate, self.gate);
        gate
    }

    /// Each part is an output, its first column there, and its width over all key heads.
    fn deal_out(
        &self,
        b: &mut Builder,
        linear: Linear,
        input: ActivationId,
        parts: &[(ActivationId, u32, u32)],
    ) {
        let heads = self.shape.key_heads;
        let all: u32 = parts.iter().map(|part| part.2).sum();
        let fused = linear.apply(b, input, "by key head", all);
        let mut first = 0;
        for &(output, column, width) in parts {
            let from = Columns::runs(first / heads, all / heads);
            let to = Columns::runs(column, width / heads);
            b.map(fused, output, Mapping { to, ..Mapping::gather(heads, width / heads, from) });
            first += width;
        }
    }
}
