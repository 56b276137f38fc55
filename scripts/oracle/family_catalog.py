"""The fixtures of the families that depart furthest from Llama, and of packed formats."""

from typing import Any

from .catalog import EVEN, LLAMA, QWEN3_MOE, TIED, hybrid, hybrid_mixture, mixture, rope, shape
from .checkpoint import Json
from .packing import CompressedTensors, Mxfp4
from .spec import Fixture

# The answer to the prompt of 40 tokens crosses from the short factors to the long ones.
LONG_ROPE = {"original_max_position_embeddings": 44, "partial_rotary_factor": 0.75} | rope(
    1e4,
    "longrope",
    short_factor=[1.0, 1.3, 1.6, 2.0, 2.5, 3.0],
    long_factor=[1.5, 2.0, 4.0, 8.0, 16.0, 24.0],
)
PHI3 = Fixture(
    "Phi3ForCausalLM", shape(64, 96, 4, 2, sliding_window=24, **TIED, **LONG_ROPE), version_4=True
)

QWEN3_NEXT = Fixture(
    "Qwen3NextForCausalLM",
    hybrid_mixture(32, 32) | {"linear_num_value_heads": 4} | rope(1e3, partial_rotary_factor=0.25),
    experts="separate",
)


def gpt_oss(hidden: int, width: int) -> Json:
    yarn = rope(1e3, "yarn", factor=8.0, original_max_position_embeddings=128, truncate=False)
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2}
    return shape(hidden, width, 4, 2, head_dim=16, sliding_window=12, **experts, **yarn)


def windows(layers: str) -> Json:
    """From `L` (local) and `G` (global)."""
    kinds = {"L": "sliding_attention", "G": "full_attention"}
    listed = [kinds[layer] for layer in layers]
    return {"num_hidden_layers": len(layers), "layer_types": listed, "sliding_window": 12} | TIED


def gemma3(layers: str, hidden: int, scalar: int) -> Json:
    rotations = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    }
    settings = {"head_dim": 32, "query_pre_attn_scalar": scalar, "rope_parameters": rotations}
    return shape(hidden, 64, 4, 2, **windows(layers)) | settings


def gemma4(layers: str, hidden: int = 32, heads: tuple[int, int] = (4, 2), **more: Any) -> Json:
    rotations = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e4,
        },
    }
    settings = {
        "head_dim": 16,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 8.0,
        "rope_parameters": rotations,
    }
    return shape(hidden, 64, *heads, **windows(layers)) | settings | more


TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4 = "Gemma4ForCausalLM"
KEYS_AS_VALUES: Json = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MIXTURE = Fixture(
    GEMMA4,
    gemma4("LG", **KEYS_AS_VALUES, enable_moe_block=True, top_k_experts=2)
    | {"num_experts": 5, "moe_intermediate_size": 32},
)
GEMMA4_SMALL = Fixture(
    GEMMA4,
    gemma4("LGLG", hidden_size_per_layer_input=8, vocab_size_per_layer_input=333)
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
)


def sigmoid_experts(**settings: Any) -> Json:
    return {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.8,
    } | settings


def latent(query_rank: int | None) -> Json:
    sizes = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 24}
    return shape(32, 64, 4, 4, q_lora_rank=query_rank, **sizes)


DEEPSEEK_YARN = rope(
    1e3, "yarn", factor=8.0, original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0
)
DEEPSEEK = Fixture(
    "DeepseekV3ForCausalLM",
    latent(32)
    | sigmoid_experts(n_routed_experts=12, n_group=4, topk_group=2, first_k_dense_replace=1)
    | DEEPSEEK_YARN,
    experts="separate",
    config_entries={"scoring_func": "sigmoid"},
)
GLM4_MOE_LITE = Fixture(
    "Glm4MoeLiteForCausalLM",
    latent(32) | sigmoid_experts() | rope(1e3),
    experts="separate",
    config_entries={"first_k_dense_replace": 1},
)
GLM4_MOE = Fixture(
    "Glm4MoeForCausalLM",
    shape(32, 64, 4, 2, head_dim=16, attention_bias=True, use_qk_norm=True)
    | sigmoid_experts()
    | rope(1e3, partial_rotary_factor=0.5),
    experts="separate",
)

QWEN4 = Fixture(
    "Qwen4ExpForCausalLM",
    hybrid_mixture(32, 32)
    | hybrid("DA", (2, 16), (4, 16))
    | {"hc_count": 3, "hc_lowrank": 8, "output_gate_type": "sigmoid"}
    | {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
    | {"split_ngram_parts": 4, "indexer_budget": 16, "indexer_compress_ratio": 4}
    # With few heads, many groups score zero, and transformers breaks those ties by chance.
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    experts="separate",
    seed=5,
)

FAMILIES = {
    "phi3": PHI3,
    "qwen3_next": QWEN3_NEXT,
    "gpt_oss": Fixture("GptOssForCausalLM", gpt_oss(40, 24)),
    "gpt_oss-mxfp4": Fixture("GptOssForCausalLM", gpt_oss(64, 32), packing=Mxfp4(), seed=1),
    "gemma3-multimodal": Fixture(
        "Gemma3ForConditionalGeneration",
        gemma3("LG", 64, 12),
        around_text={"vision_config": TOWER | {"image_size": 8, "patch_size": 4}}
        | {"mm_tokens_per_image": 4},
    ),
    # Its global head has the real width.
    "gemma4-multimodal": Fixture(
        "Gemma4ForConditionalGeneration",
        gemma4("LG", heads=(2, 2), global_head_dim=512, **KEYS_AS_VALUES),
        around_text={
            "vision_config": TOWER
            | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 4}
            | {"position_embedding_size": 16}
        },
    ),
    "gemma4-mixture": GEMMA4_MIXTURE,
    "gemma4-small": GEMMA4_SMALL,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "glm4_moe": GLM4_MOE,
    "qwen4_exp": QWEN4,
}

PACKED = {
    "llama-compressed-fp8": Fixture(LLAMA, EVEN, packing=CompressedTensors("float", "channel")),
    "llama-compressed-int4": Fixture(
        LLAMA, EVEN, packing=CompressedTensors("int", "group", 64, is_symmetric=False)
    ),
    "qwen3_moe-compressed-int4": Fixture(
        QWEN3_MOE,
        shape(64, 64, 4, 2, **mixture(6, 2, 32, norm_topk_prob=True)),
        experts="separate",
        packing=CompressedTensors("int", "group", 32),
    ),
}
