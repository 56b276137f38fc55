"""Models that leave out one of their family's peculiarities."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import silu

from . import checkpoint, reference

Settings = Iterator[tuple[str, checkpoint.Json]]
UNSEEN = re.compile(r"\.visual\.|vision|multi_modal")


def wrong_rotations(rope: checkpoint.Json) -> Settings:
    if "rope_theta" not in rope:
        for kind, own in rope.items():
            for mistake, changed in wrong_rotations(own):
                yield f"{mistake} in {kind}", rope | {kind: changed}
        return
    yield "rope theta", rope | {"rope_theta": 2 * rope["rope_theta"]}
    if rope["rope_type"] == "proportional":
        yield "rotated share", rope | {"partial_rotary_factor": 1.0}
    elif rope["rope_type"] != "default":
        yield "rope scaling", rope | {"rope_type": "default"}
    if rope["rope_type"] == "longrope":
        yield "short factors", rope | {"short_factor": rope["long_factor"]}
        yield "long factors", rope | {"long_factor": rope["short_factor"]}
        yield "attention factor", rope | {"attention_factor": 1.0}


def wrong_settings(config: Any) -> Settings:
    for mistake, rope in wrong_rotations(config.rope_parameters):
        yield mistake, {"rope_parameters": rope}
    for name in ("sliding_window", "num_experts_per_tok", "top_k_experts"):
        if getattr(config, name, None):
            yield name, {name: getattr(config, name) + 1}
    for name in ("norm_topk_prob", "rope_interleave"):
        if hasattr(config, name) and not config.model_type.startswith("qwen3_5"):
            yield name, {name: not getattr(config, name)}
    neutral = {
        "routed_scaling_factor": 1.0,
        "final_logit_softcapping": None,
        "query_pre_attn_scalar": 256,
        "indexer_budget": 1024,
        "output_gate_type": "silu",
    }
    for name, value in neutral.items():
        if getattr(config, name, value) != value:
            yield name, {name: value}
    if getattr(config, "n_group", 1) > 1:
        yield "expert groups", {"topk_group": config.n_group}
    kinds = set(getattr(config, "layer_types", None) or ())
    if {"full_attention", "sliding_attention"} <= kinds and config.model_type != "gemma4_text":
        yield "windowed layers", {"layer_types": ["sliding_attention"] * config.num_hidden_layers}
    if config.rms_norm_eps > 1e-3:
        yield "norm epsilon", {"rms_norm_eps": 1e-6}


def wrong_weights(model: Any) -> Iterator[tuple[str, checkpoint.Tensors]]:
    kinds: dict[str, checkpoint.Tensors] = {}
    for name, tensor in model.state_dict().items():
        kind = re.sub(r".*layers\.\d+\.", "", name)
        if UNSEEN.search(name) or not tensor.is_floating_point():
            continue
        if tensor.ndim == 1:
            # A norm weight, bias or decay with its detail lost.
            plain = float(tensor.mean()) if len(tensor) > 1 else 1.0
            kinds.setdefault(kind, {})[name] = torch.full_like(tensor, plain)
        elif re.search(r"experts\.|shared_expert_gate|per_layer|\.ple\.|hyper|indexer", name):
            kinds.setdefault(kind, {})[name] = tensor.roll(1, -1 if len(tensor) == 1 else 0)
        elif kind == "self_attn.v_proj.weight":
            head_rows = model.get_submodule(name.removesuffix(".v_proj.weight")).head_dim
            if head_rows < len(tensor):
                kinds.setdefault("head order", {})[name] = tensor.roll(head_rows, 0)
    yield from kinds.items()


def unnormed(module: Any) -> None:
    module.forward = lambda values: values


# What no setting or weight stands for: by the end of a module's class or name.
WRONG_CODE: dict[str, tuple[str, Callable[[Any], None]]] = {
    "clamp": ("GptOssExperts", lambda module: setattr(module, "limit", 1e9)),
    "gate's slope": ("GptOssExperts", lambda module: setattr(module, "alpha", 1.0)),
    "embedding's scale": ("ScaledWordEmbedding", lambda module: module.embed_scale.fill_(1.0)),
    "activation": ("GELUTanh", lambda module: setattr(module, "forward", silu)),
    "values' norm": ("self_attn.v_norm", unnormed),
    "router's norm": ("router.norm", unnormed),
}


def mistaken_models(model: Any) -> Iterator[tuple[str, Any]]:
    weights = model.state_dict()
    for mistake, settings in wrong_settings(model.config.get_text_config()):
        config = copy.deepcopy(model.config)
        config.get_text_config().update(settings)
        yield mistake, reference.build(config, weights)
    for mistake, changed in wrong_weights(model):
        yield mistake, reference.build(model.config, weights | changed)
    for mistake, (ending, spoil) in WRONG_CODE.items():
        wrong = copy.deepcopy(model)
        spoiled = [
            module
            for name, module in wrong.named_modules()
            if name.endswith(ending) or type(module).__name__.endswith(ending)
            if not UNSEEN.search(name)
        ]
        for module in spoiled:
            spoil(module)
        if spoiled:
            yield mistake, wrong
