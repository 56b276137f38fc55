"""Proof that a fixture shows mistakes and forgives rounding."""

from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from . import checkpoint, reference
from .expected import Case
from .mistakes import mistaken_models

# In log-probability; the engine's tests allow 0.05.
MAX_ROUNDING_EFFECT = 0.015
MIN_MISTAKE_EFFECT = 0.1


class HalfCache(DynamicCache):
    """Keeps keys and values at 16 bits, as the engine does."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


def distance(model: Any, case: Case, cache: Any = None) -> float:
    """How far `model` puts a log-probability of the case from its expected value, at most."""
    scores = reference.score(model, case.prompt_ids, case.answer.token_ids, cache)
    return float((scores - torch.tensor(case.answer.logprobs)).abs().max())


def rounding_effect(unrounded: Any, case: Case) -> float:
    """The effect of the engine's arithmetic: unrounded weights and a 16-bit cache."""
    return distance(unrounded, case, HalfCache(config=unrounded.config))


def faintest_mistake(model: Any, cases: list[Case]) -> tuple[float, str]:
    """The mistake that moves the cases least, which must still fail the engine's tests."""
    effect, mistake = min(
        (max(distance(wrong, case) for case in cases), mistake)
        for mistake, wrong in mistaken_models(model)
    )
    if not effect >= MIN_MISTAKE_EFFECT:
        raise ValueError(f"a wrong {mistake} moves the answers by only {effect:.3f}")
    return effect, mistake


def require_split_state(folder: Path) -> None:
    shards = checkpoint.read_json(folder / checkpoint.INDEX)["weight_map"]
    states = [name for name in shards if checkpoint.QUANT_STATE in name]
    if all(shards[name] == shards[name.partition(checkpoint.QUANT_STATE)[0]] for name in states):
        raise ValueError("every quantization state is beside its weight; change the shard size")
