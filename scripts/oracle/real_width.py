"""One layer of each kind at a real model's width, against transformers."""

import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from . import checkpoint, compare, reference
from .checkpoint import Json

PRESETS = Path(__file__).resolve().parents[2] / "src" / "compress" / "presets.json"


def layers(*kinds: str, **settings: object) -> Json:
    listed = [f"{kind}_attention" for kind in kinds]
    return {"num_hidden_layers": len(kinds), "layer_types": listed} | settings


ONE: Json = {"num_hidden_layers": 1}
HYBRID = layers("linear", "full")
# The prompt passes this window. The oracle holds every weight in float32, so there are fewer
# tokens and experts than in the real models.
WINDOWED = layers("sliding", "full", sliding_window=8, vocab_size=32_768)
SIGMOID: Json = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
SIGMOID |= {"vocab_size": 32_768}
CHANGES: dict[str, Json] = {
    "llama-3.1-70b": ONE,
    "qwen3-8b": ONE,
    "qwen3-30b-a3b": ONE,
    "qwen3.8-27b": HYBRID,
    "qwen3-next-80b": HYBRID | {"num_experts": 64},
    "qwen3.8-flash-next": HYBRID
    | {"num_experts": 64, "ple_layer_ids": [1], "ngram_vocab_size_base": 1000, "indexer_budget": 8},
    "phi-4": ONE,
    "gpt-oss-20b": WINDOWED,
    "gemma-3-27b": WINDOWED,
    "gemma-4-e4b": WINDOWED
    | layers("sliding", "full", "sliding", "full", num_kv_shared_layers=2)
    | {"vocab_size_per_layer_input": 32_768},
    "gemma-4-26b-a4b": WINDOWED | {"num_experts": 64},
    "gemma-4-31b": WINDOWED,
    "glm-4.5-air": SIGMOID,
    "glm-4.7-flash": SIGMOID,
    "kimi-k2": SIGMOID,
    "deepseek-v3": SIGMOID,
}


def check(sluice: Path, preset: str, scratch: Path | None) -> None:
    """Streams it through 1 GiB."""
    config = checkpoint.read_json(PRESETS)[preset]
    config.get("text_config", config).update(CHANGES[preset])
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        source, folder = Path(name, "config.json"), Path(name, "model")
        checkpoint.write_json(source, config)
        subprocess.run([sluice, "synthesize", source, folder], check=True)
        report = compare.generate(sluice, folder, 3, "--vram", "1GiB", "--ram", "0")
        # transformers has no quantized experts.
        if not any("experts" in field for field in config):
            compare.load_quantized(folder)
        read = AutoConfig.from_pretrained(folder)
        weights = reference.decoded_weights(folder, read, rounded=False)
        compare.check(preset, report, reference.build(read, with_joined_latents(weights)))


def with_joined_latents(weights: checkpoint.Tensors) -> checkpoint.Tensors:
    """`synthesize` writes latent attention's two projections apart, as a GGUF file has them."""
    for name in [name for name in weights if ".k_b_proj." in name]:
        keys, values = weights.pop(name), weights.pop(name.replace("k_b", "v_b"))
        weights[name.replace("k_b", "kv_b")] = torch.cat([keys.mT, values], 1).flatten(0, 1)
    return weights
