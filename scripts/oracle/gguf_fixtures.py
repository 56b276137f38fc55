"""Fixtures that llama.cpp converts and quantizes, and that transformers answers."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch

from . import adapters, checkpoint, fixtures, mtp, pictures
from .gguf_catalog import Conversion
from .llama_cpp import LlamaCpp

# The limits on pixels that Qwen3.5 is published with, which an mmproj file does not keep.
IMAGE_AREAS = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
VIDEO_AREAS = {"shortest_edge": 4096, "longest_edge": 25_165_824}
BLOCK_TYPES = (
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S "
    "IQ2_S IQ4_XS IQ1_M MXFP4 NVFP4 Q2_0"
)


def store_decoded(tools: LlamaCpp, conversion: Conversion, source: Path, quantized: Path) -> None:
    """Replaces the source's matrices by what the quantized file holds.

    Where each weight went is found by converting the weights' own numbers, so that nothing here
    repeats the engine's idea of the converter.
    """
    tensors = checkpoint.dequantize(checkpoint.read_tensors(source))
    matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1]
    sizes = [tensors[name].numel() for name in matrices]
    values = torch.cat([tensors[name].flatten() for name in matrices])

    for shard in source.glob("model*.safetensors*"):
        shard.unlink()

    def store(flat: Any) -> None:
        for name, part in zip(matrices, flat.split(sizes), strict=True):
            tensors[name] = part.view(tensors[name].shape)
        checkpoint.write_tensors(source / checkpoint.WEIGHTS, tensors)

    # No vector has such values.
    first = 1 << 20
    store(torch.arange(first, first + len(values)).float())
    numbered = source.parent / "numbered.gguf"
    tools.convert(source, numbered, *conversion.flags, is_older=conversion.is_older)
    decoded = tools.decode(quantized)
    for name, numbers in tools.decode(numbered).items():
        if numbers.min() >= first:
            values[numbers.astype(int) - first] = torch.tensor(decoded[name])
    store(values)


def write(tools: LlamaCpp, name: str, conversion: Conversion, root: Path) -> str:
    fixture = conversion.source
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, name)
        plain, quantized = Path(scratch, "plain.gguf"), Path(scratch, "model.gguf")
        folder.mkdir()
        model, tokenizer = fixtures.save(name, fixture, source)
        # The converter gives the first Qwen's epsilon a key that its own loader does not read.
        config = checkpoint.read_json(source / "config.json")
        if "layer_norm_epsilon" in config:
            config["rms_norm_eps"] = config["layer_norm_epsilon"]
            checkpoint.write_json(source / "config.json", config)
        tools.convert(source, plain, *conversion.flags, is_older=conversion.is_older)
        tools.quantize(plain, quantized, conversion.types)
        types = tools.types(quantized)
        if missing := {kind.upper() for kind in conversion.types.values()} - types:
            raise ValueError(f"the quantizer wrote no {sorted(missing)}")
        if conversion.is_split:
            flags = ("--split-max-tensors", 15, "--no-tensor-first-split")
            tools.run("llama-gguf-split", *flags, quantized, folder / "model")
        else:
            shutil.copy(quantized, folder)
        if fixture.vision and fixture.sees:
            processor = pictures.save_processor(fixture.vision["patch_size"], tokenizer, source)
            tools.convert(source, folder / "mmproj-F32.gguf", "--mmproj")
        store_decoded(tools, conversion, source, quantized)
        decoded = fixtures.read_back(fixture, model, source, rounded=True)
        summary = fixtures.write_answers(fixture, decoded, decoded, tokenizer, folder)
        adapters.write(name, decoded, decoded, tokenizer, root.with_name("adapters"))
        if fixture.sees:
            for part, areas in [("image", IMAGE_AREAS), ("video", VIDEO_AREAS)]:
                own = getattr(processor, f"{part}_processor")
                own.size = type(own.size)(**areas)
            pictures.write_answers(decoded, processor, fixtures.ANSWER_TOKENS, folder)
        shutil.rmtree(root / name, ignore_errors=True)
        shutil.copytree(folder, root / name)
    return f"{' '.join(sorted(types))}; {summary}"


def write_mtp(tools: LlamaCpp, data: Path) -> None:
    """The trained model with its head inside, and with its head beside it."""
    source = data / "fixtures" / mtp.NAME
    files = {
        "gguf-inside/model.gguf": (),
        "gguf-beside/model.gguf": ("--no-mtp",),
        "gguf-beside/mtp-model.gguf": ("--mtp",),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for file, flags in files.items():
            plain, quantized = Path(scratch, "plain.gguf"), Path(scratch, "model.gguf")
            tools.convert(source, plain, *flags)
            tools.quantize(plain, quantized, {})
            target = data / "mtp" / file
            target.parent.mkdir(exist_ok=True)
            shutil.copy(quantized, target)


def write_blocks(tools: LlamaCpp, folder: Path) -> None:
    """Random blocks of each type, each run followed by its weights."""
    random = numpy.random.default_rng(0)
    content, samples = b"", []
    for name in BLOCK_TYPES.split():
        kind = tools.gguf.GGMLQuantizationType[name]
        weights, size = tools.gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (4096 // weights, size), numpy.uint8)
        with numpy.errstate(all="ignore"):
            decoded = tools.gguf.quants.dequantize(blocks, kind)
        kept = numpy.flatnonzero(numpy.isfinite(decoded).all(axis=1))[: 2048 // weights]
        samples.append({"name": name, "offset": len(content), "blocks": len(kept)})
        content += blocks[kept].tobytes() + decoded[kept].astype("<f4").tobytes()
    folder.mkdir(exist_ok=True)
    (folder / "samples.bin").write_bytes(content)
    checkpoint.write_text(folder / "samples.json", json.dumps(samples).replace("}, ", "},\n "))
