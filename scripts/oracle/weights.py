"""Random weights: strong enough that a mistake shows, tame enough that rounding does not."""

from typing import Any

import torch

from .checkpoint import Tensors

LOGIT_DEVIATION = 1.8
# A matrix's output deviation for inputs of deviation 1, where that is not 1.
GAINS = {
    "q_proj": 1.25,
    "k_proj": 1.25,
    "o_proj": 0.6,
    "out_proj": 0.3,
    "down_proj": 0.4,
    "embed_tokens": 4.0,
    "lm_head": LOGIT_DEVIATION,
}
# Qwen3.5 has few attention layers, and a gate that halves their output.
HYBRID_GAINS = GAINS | {"o_proj": 2.5}
# Norms that end a block set its output's size, so they take the place of its gain.
NORM_GAINS = {"post_self_attn_layernorm": 0.3, "post_mlp_layernorm": 0.3}


def randomize(model: Any, generator: torch.Generator) -> None:
    tied = model.config.tie_word_embeddings
    family = model.config.model_type
    gains = HYBRID_GAINS if family.startswith(("qwen3_5", "qwen3_next", "qwen4")) else GAINS
    for name, parameter in model.named_parameters():
        *_, module, kind = name.split(".")
        noise = torch.randn(parameter.shape, generator=generator)
        if kind == "A_log":
            # Heads that remember for a few tokens, and heads that remember for a hundred.
            value = torch.linspace(-4.0, 0.0, len(noise)) + 0.3 * noise
        elif kind == "dt_bias":
            value = noise - 0.5
        elif kind == "bias":
            value = 0.3 * gains.get(module, 1.0) * noise
        elif tied and name == "model.norm.weight":
            # Mixed signs, or a tied head would answer every token with itself.
            value = noise.sign() * (0.8 + 0.25 * noise.abs())
        elif parameter.ndim == 1:
            # A new norm holds its neutral value: 1, or 0 where it multiplies by 1 + weight.
            value = NORM_GAINS.get(module, 1.0) * (parameter + 0.25 * noise)
        elif module == "experts":
            value = noise / parameter.shape[-1] ** 0.5
        else:
            gain = gains.get("lm_head" if tied and module == "embed_tokens" else module, 1.0)
            value = gain * noise / parameter[0].numel() ** 0.5
        parameter.copy_(in_family(family, name, value, noise))
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            noise = torch.rand(buffer.shape, generator=generator)
            buffer.copy_(0.3 * noise if name.endswith("bias") else 0.5 + 0.3 * noise)


def in_family(family: str, name: str, value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """What a family needs in place of the usual `value`."""
    *_, module, kind = name.split(".")
    if family == "gpt_oss":
        # Gates reach the clamp at 7, and sinks take a good share.
        own = {
            "gate_up_proj": 3.5 * noise / len(noise[0]) ** 0.5 if noise.ndim == 3 else value,
            "down_proj": 0.08 * value,
            "gate_up_proj_bias": noise,
            "down_proj_bias": 0.3 * noise,
            "sinks": 2 + noise,
        }
        return own.get(kind, value)
    if family.startswith("qwen4"):
        # The n-grams would drown the blocks.
        return {"block_inject_weight": 3, "down_proj": 3, "out_proj": 3}.get(module, 1) * value
    if family.startswith("gemma"):
        # Gemma 3's norms multiply by 1 + weight.
        offset = float(family.startswith("gemma3"))
        if module.startswith("post_") and "norm" in module:
            return 0.8 * (value + offset) - offset
        if name.endswith("model.norm.weight"):
            return noise.sign() * (0.8 + 0.25 * noise.abs()) - offset
        # Gemma 4 does not scale its scores.
        if module == "q_norm" and not offset:
            return torch.Tensor(1.5 * value / len(value) ** 0.5)
    return value


def prediction_head(model: Any, generator: torch.Generator) -> Tensors:
    """Qwen3.5's `mtp.*` tensors, which real checkpoints carry and transformers drops."""
    config = model.config.text_config
    hidden = config.hidden_size
    layer = model.model.language_model.layers[config.layer_types.index("full_attention")]
    shapes = {f"layers.0.{name}": tensor.shape for name, tensor in layer.state_dict().items()}
    shapes["fc.weight"] = (hidden, 2 * hidden)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"{norm}.weight"] = (hidden,)
    return {
        f"mtp.{name}": (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(model.dtype)
        for name, shape in shapes.items()
    }
