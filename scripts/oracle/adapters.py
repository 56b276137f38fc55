"""LoRA adapters for some fixtures, made and answered by PEFT."""

import copy
import shutil
import zlib
from pathlib import Path
from typing import Any

import peft
import torch

from . import checkpoint, checks, expected

ALL: checkpoint.Json = {"target_modules": "all-linear"}
DORA: checkpoint.Json = {"use_dora": True}
EXPERTS: checkpoint.Json = {
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
# By the base fixture, `LoraConfig`'s arguments.
ADAPTERS: dict[str, checkpoint.Json] = {
    "llama-nf4": ALL
    | {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.mlp.up_proj": 9}},
    "llama-f16-linear": ALL | DORA,
    "qwen3": {
        "target_modules": ["embed_tokens", "lm_head", "k_proj"],
        "modules_to_save": ["post_attention_layernorm"],
    },
    "phi3": ALL,
    "glm4_moe": {
        "target_modules": ["q_proj"],
        "target_parameters": ["mlp.gate.weight", "1.mlp.experts.down_proj"],
        "alpha_pattern": {"gate.weight": 40},
    },
    "qwen3_moe-nf4": EXPERTS,
    "gpt_oss-mxfp4": EXPERTS,
    "gemma3-multimodal": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "deepseek_v3": {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]},
    # The converter reorders the rows of these two.
    "gguf-llama-split": ALL | DORA,
    "gguf-qwen3_5": {"target_modules": r".*language_model.*_proj\w*"},
}


def adapt(base: str, model: Any) -> Any:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **ADAPTERS[base])
    adapted: Any = peft.get_peft_model(copy.deepcopy(model), config).eval()
    generator = torch.Generator().manual_seed(zlib.crc32(base.encode()))
    for name, parameter in adapted.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "magnitude" in name or "modules_to_save" in name:
            parameter *= 1 + 0.2 * noise
        elif "lora_" in name:
            parameter.copy_(0.08 * noise)
    return adapted


def write(base: str, model: Any, unrounded: Any, tokenizer: Any, root: Path) -> None:
    """Writes `root/base`, if that fixture has an adapter."""
    if base not in ADAPTERS:
        return
    adapted, exact = adapt(base, model), adapt(base, unrounded)

    def forgives_rounding(case: expected.Case) -> bool:
        return checks.rounding_effect(exact, case) <= checks.MAX_ROUNDING_EFFECT

    cases = expected.find_cases(adapted, tokenizer, 8, forgives_rounding)
    if max(checks.distance(model, case) for case in cases) < 5 * checks.MIN_MISTAKE_EFFECT:
        raise ValueError(f"the adapter of {base} changes too little")
    folder = root / base
    shutil.rmtree(folder, ignore_errors=True)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    saved = checkpoint.read_json(folder / "adapter_config.json")
    if isinstance(saved["target_modules"], list):
        saved["target_modules"].sort()
    checkpoint.write_json(folder / "adapter_config.json", saved)
    expected.write(folder / "expected.json", cases)
