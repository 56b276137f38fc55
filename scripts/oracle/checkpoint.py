"""A checkpoint's files, and its tensors as float32."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes.functional import QuantState, dequantize_4bit
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANT_STATE = ".quant_state.bitsandbytes__"


def locate(model: str) -> Path:
    """The folder of a model given by its path or its hub id."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.safetensors", "*.json", "*.jinja"]))


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def write_text(path: Path, text: str) -> None:
    path.write_text(text + "\n", encoding="utf-8", newline="\n")


def write_json(path: Path, value: Json) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False))


def model_class(config: Any) -> Any:
    return getattr(transformers, config.architectures[0])


def read_tensors(folder: Path) -> Tensors:
    files = [WEIGHTS]
    if (folder / INDEX).exists():
        files = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def write_tensors(path: Path, tensors: Tensors) -> None:
    separate = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    save_file(separate, path, metadata={"format": "pt"})


def dequantize(stored: Tensors, *, rounded: bool = True) -> Tensors:
    """Every weight as float32, without its quantization state.

    bitsandbytes rounds a 4-bit weight to the type it was quantized from; `rounded=False` leaves
    that step out, as the engine does.
    """
    tensors = dict(stored)
    for name in stored:
        if QUANT_STATE in name:
            weight = name.partition(QUANT_STATE)[0]
            parts = {key: tensors.pop(key) for key in stored if key.startswith(f"{weight}.")}
            tensors[weight] = decode_4bit(stored[weight], parts, rounded=rounded)
        elif name.endswith(".SCB"):
            module = name.removesuffix(".SCB")
            tensors.pop(f"{module}.weight_format", None)
            scales = tensors.pop(name)[:, None]
            tensors[f"{module}.weight"] = stored[f"{module}.weight"].float() * scales / 127
    return {name: widened(tensor) for name, tensor in tensors.items()}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """An n-gram table's hashes need all of their 64 bits."""
    return tensor if tensor.dtype == torch.int64 else tensor.float()


def decode_4bit(codes: torch.Tensor, parts: Tensors, *, rounded: bool) -> torch.Tensor:
    state = QuantState.from_dict(parts, device="cpu")
    if not rounded:
        state.dtype = torch.float32
    # Blocks ignore row ends, but bitsandbytes' AVX-512 decoder gives wrong values when an even
    # row ends inside one. It is right on the matrix as one long row.
    shape = state.shape
    state.shape = torch.Size([shape.numel()])
    return dequantize_4bit(codes, state).reshape(shape)
