"""Running a model in float32 with transformers."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from . import checkpoint, packing
from .fp8 import Fp8


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    logprobs: list[float]


def build(config: Any, weights: checkpoint.Tensors) -> Any:
    model, report = checkpoint.model_class(config).from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        dtype=torch.float32,
        output_loading_info=True,
        experts_implementation="eager",
    )
    # An n-gram table's hashes follow from the config.
    state = model.state_dict()
    if missing := [name for name in report["missing_keys"] if state[name].is_floating_point()]:
        raise ValueError(f"the checkpoint lacks {sorted(missing)}")
    return model.eval()


def load(folder: Path, *, rounded: bool = True) -> Any:
    """The model in `folder`, with any quantized weights decoded."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return build(config, decoded_weights(folder, config, rounded=rounded))


def decoded_weights(folder: Path, config: Any, *, rounded: bool) -> checkpoint.Tensors:
    """Also takes the quantization out of `config`."""
    stored = checkpoint.read_tensors(folder)
    if hasattr(config, "quantization_config"):
        method = config.quantization_config.get("quant_method")
        if method == "fp8":
            stored = Fp8(config.quantization_config["weight_block_size"]).dequantize(stored)
        elif method in ("mxfp4", "compressed-tensors"):
            stored = packing.unpack(stored, config.quantization_config)
        elif method != "bitsandbytes":
            raise ValueError(f"{folder} is quantized by {method}")
        del config.quantization_config
    return checkpoint.dequantize(stored, rounded=rounded)


def restarts(model: Any) -> bool:
    """LongRoPE turns every position by the length so far, so `generate` drops its cache."""
    return bool(model.config.get_text_config().rope_parameters.get("rope_type") == "longrope")


def greedy(model: Any, prompt_ids: list[int], count: int, margin: float) -> Answer | None:
    """`count` greedy tokens, end tokens included; None if a runner-up comes within `margin`."""
    answer = Answer([], [])
    ids, cache = prompt_ids, None
    for _ in range(count):
        output = model(torch.tensor([ids]), cache=cache, use_cache=True, logits_to_keep=1)
        best = output.logits[0, -1].log_softmax(-1).topk(2)
        if not best.values[0] - best.values[1] > margin:
            return None
        ids, cache = [int(best.indices[0])], output.past_key_values
        answer.token_ids.extend(ids)
        answer.logprobs.append(float(best.values[0]))
        if restarts(model):
            ids, cache = prompt_ids + answer.token_ids, None
    return answer


def score(model: Any, prompt_ids: list[int], token_ids: list[int], cache: Any = None) -> Any:
    """The log-probability of each of `token_ids` after the prompt."""
    if restarts(model) and len(token_ids) > 1:
        earlier = score(model, prompt_ids, token_ids[:-1], copy.deepcopy(cache))
        return torch.cat(
            [earlier, score(model, prompt_ids + token_ids[:-1], token_ids[-1:], cache)]
        )
    logits = model(
        torch.tensor([prompt_ids + token_ids[:-1]]),
        cache=cache,
        use_cache=cache is not None,
        logits_to_keep=len(token_ids),
    ).logits[0]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids]


def perplexity(model: Any, ids: list[int], window: int) -> float:
    """Over consecutive windows, each from an empty cache, predicting all but their first tokens."""
    if window < 2 or len(ids) < 2:
        raise ValueError("the window and the text both need at least 2 tokens")
    pieces = [ids[start : start + window] for start in range(0, len(ids), window)]
    scores = [score(model, piece[:1], piece[1:]) for piece in pieces if len(piece) >= 2]
    return math.exp(-float(torch.cat(scores).double().mean()))
