"""MXFP4 and compressed-tensors. Their makers' own code decodes them."""

from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from .checkpoint import Json, Tensors


@dataclass(frozen=True)
class Mxfp4:
    def config(self) -> Json:
        return {"quant_method": "mxfp4"}

    def pack(self, tensors: Tensors, matrices: list[str]) -> Tensors:
        packed = dict(tensors)
        for name in (name for name in matrices if ".experts." in name):
            blocks = packed.pop(name).float().mT.unflatten(-1, (-1, 32))
            exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
            values = blocks / 2 ** exponents[..., None]
            codes = (values[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1).byte()
            packed[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            packed[f"{name}_scales"] = (exponents + 127).byte()
        return packed


@dataclass(frozen=True)
class CompressedTensors:
    kind: str
    strategy: str
    group_size: int | None = None
    is_symmetric: bool = True

    def config(self) -> Json:
        weights = {
            "type": self.kind,
            "num_bits": 4 if self.kind == "int" else 8,
            "strategy": self.strategy,
            "group_size": self.group_size,
            "symmetric": self.is_symmetric,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if self.kind == "int" else "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
        }

    def pack(self, tensors: Tensors, matrices: list[str]) -> Tensors:
        compressor, scheme = compressor_for(self.config())
        packed = dict(tensors)
        for name in matrices:
            weight = packed.pop(name)
            groups = weight.unflatten(-1, (-1, self.group_size or weight.shape[-1]))
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
            for part, tensor in compressor.compress(parts, scheme).items():
                packed[name.removesuffix("weight") + part] = tensor
        return packed


def compressor_for(config: Json) -> tuple[Any, Any]:
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    return BaseCompressor.get_value_from_registry(config["format"]), scheme


def unpack(stored: Tensors, config: Json) -> Tensors:
    tensors = dict(stored)
    for name in stored:
        if name.endswith("_blocks"):
            matrix = name.removesuffix("_blocks")
            blocks, scales = tensors.pop(name), tensors.pop(f"{matrix}_scales")
            tensors[matrix] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        elif name.endswith(".weight_scale"):
            module = name.removesuffix("weight_scale")
            own = [key for key in stored if key.startswith(f"{module}weight")]
            parts = {key.removeprefix(module): tensors.pop(key) for key in own}
            parts["weight_scale"] = parts["weight_scale"].float()
            compressor, scheme = compressor_for(config)
            tensors[f"{module}weight"] = compressor.decompress(parts, scheme)["weight"]
    return tensors
