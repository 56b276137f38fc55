"""The GGUF fixtures, by name."""

from dataclasses import dataclass, field, replace

from . import catalog, family_catalog
from .catalog import FIXTURES, LLAMA, LLAMA3_ROPE, TIED, mixture, shape
from .family_catalog import FAMILIES
from .layouts import ChatGlm
from .spec import Fixture


@dataclass(frozen=True)
class Conversion:
    source: Fixture
    # By a pattern of the tensors' names.
    types: dict[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    is_older: bool = False
    is_split: bool = False


def by_layer(*layers: str) -> dict[str, str]:
    """From each layer's types for its seven matrices."""
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    return {
        rf"blk\.{index}\.{matrix}\.": kind
        for index, kinds in enumerate(layers)
        for matrix, kind in zip(matrices, kinds.split(), strict=True)
    }


EXPERT_TYPES = {"gate_exps": "q5_0", "up_exps": "mxfp4", "down_exps": "iq4_nl"}

CONVERSIONS = {
    # Blocks of 256 need rows so wide.
    "gguf-llama-wide": Conversion(
        Fixture(LLAMA, shape(256, 256, 4, 1, **LLAMA3_ROPE), bos=True, perplexity=(300, 128)),
        by_layer(
            "q2_k q5_k q6_k iq3_s iq1_s iq2_xs q3_k", "iq2_xxs iq4_xs q4_k iq3_xxs iq1_m iq2_s q4_k"
        )
        | {"token_embd": "q3_k", "output": "q6_k"},
    ),
    "gguf-llama-split": Conversion(
        Fixture(LLAMA, shape(64, 128, 4, 2, attention_bias=True, **TIED), seed=1),
        by_layer("q4_0 q4_1 q5_0 q5_1 iq4_nl mxfp4 q2_0", "f16 bf16 q8_0 f32 q4_1 q4_0 q5_1"),
        is_split=True,
    ),
    "gguf-mixtral": Conversion(
        Fixture(catalog.MIXTRAL, shape(64, 32, 4, 2, num_local_experts=4), experts="separate"),
        EXPERT_TYPES,
    ),
    "gguf-qwen-v1": Conversion(FIXTURES["qwen-v1"]),
    "gguf-qwen2-yarn": Conversion(FIXTURES["qwen2-yarn"], flags=("--fuse-qkv",)),
    "gguf-qwen3": Conversion(FIXTURES["qwen3"], {"ffn": "q4_0"}),
    "gguf-qwen3_moe": Conversion(
        Fixture(
            catalog.QWEN3_MOE,
            shape(64, 64, 4, 2, head_dim=32, **mixture(10, 2, 32, norm_topk_prob=True)),
            experts="separate",
        ),
        EXPERT_TYPES,
    ),
    "gguf-qwen3_5": Conversion(FIXTURES["qwen3_5-multimodal"], flags=("--no-mtp",), is_older=True),
    "gguf-qwen3_5-vision": Conversion(
        replace(FIXTURES["qwen3_5-vision"], vision=catalog.tower(32) | {"patch_size": 16}),
        flags=("--no-mtp",),
    ),
    "gguf-qwen3_5_moe": Conversion(
        Fixture(
            catalog.QWEN3_5_MOE,
            catalog.hybrid_mixture(32, 32) | {"linear_num_value_heads": 4},
            experts="separate",
        ),
        flags=("--no-mtp", "--fuse-gate-up-exps"),
    ),
    # Without this entry the converter takes the width for the context.
    "gguf-glm": Conversion(replace(FIXTURES["glm"], config_entries={"seq_length": 1024})),
    "gguf-glm4": Conversion(Fixture("Glm4ForCausalLM", shape(64, 96, 4, 2, head_dim=24))),
    "gguf-chatglm": Conversion(
        Fixture(catalog.GLM, shape(64, 96, 4, 2, head_dim=16), layout=ChatGlm())
    ),
    "gguf-phi3": Conversion(FAMILIES["phi3"]),
    "gguf-qwen3_next": Conversion(FAMILIES["qwen3_next"], flags=("--no-mtp",)),
    "gguf-gpt_oss": Conversion(
        replace(FAMILIES["gpt_oss-mxfp4"], packing=None, seed=0), {"_exps.weight": "mxfp4"}
    ),
    # A GGUF file cannot hold another pattern of layers, or another scale of the scores.
    "gguf-gemma3": Conversion(
        Fixture("Gemma3ForCausalLM", family_catalog.gemma3("LLLLLG", 32, 32))
    ),
    "gguf-gemma4-mixture": Conversion(FAMILIES["gemma4-mixture"]),
    "gguf-gemma4-small": Conversion(FAMILIES["gemma4-small"]),
    "gguf-deepseek_v3": Conversion(FAMILIES["deepseek_v3"]),
    "gguf-glm4_moe_lite": Conversion(FAMILIES["glm4_moe_lite"], flags=("--no-mtp",)),
    "gguf-glm4_moe": Conversion(FAMILIES["glm4_moe"], flags=("--no-mtp",)),
    "gguf-qwen4_exp": Conversion(FAMILIES["qwen4_exp"], flags=("--no-mtp",)),
}
