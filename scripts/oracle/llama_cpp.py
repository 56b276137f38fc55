"""llama.cpp's converter and quantizer, from a prefix that holds `bin` and `source`."""

import importlib
import multiprocessing
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy


class LlamaCpp:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix.resolve()
        # Its own copy of the package knows the newest types.
        sys.path[:0] = [str(self.prefix / "source"), str(self.prefix / "source/gguf-py")]
        self.gguf: Any = importlib.import_module("gguf")

    def run(self, tool: str, *arguments: object) -> None:
        command = [str(word) for word in (self.prefix / "bin" / tool, *arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise ValueError(f"{tool} failed: {result.stderr[-1500:]}")

    def convert(self, source: Path, target: Path, *flags: str, is_older: bool = False) -> None:
        """To float32. Older versions did not stack DeltaNet's projections."""
        arguments = [str(source), "--outfile", str(target), "--outtype", "f32", *flags]
        # The converter keeps its flags in its classes.
        process = multiprocessing.get_context("fork").Process(
            target=run_converter, args=(arguments, is_older)
        )
        process.start()
        process.join()
        if process.exitcode != 0:
            raise ValueError(f"the converter failed on {source.name}")

    def quantize(self, source: Path, target: Path, types: dict[str, str]) -> None:
        """`types` maps patterns of names to types, the first that matches; the rest become Q8_0."""
        importance = target.with_suffix(".dat")
        self.write_even_importance(source, importance)
        named = {"token_embd": "--token-embedding-type", "output": "--output-tensor-type"}
        flags = ["--imatrix", str(importance)]
        for pattern, kind in types.items():
            own_flag = named.get(pattern)
            flags += [own_flag, kind] if own_flag else ["--tensor-type", f"{pattern}={kind}"]
        self.run("llama-quantize", *flags, source, target, "Q8_0", 1)

    def write_even_importance(self, model: Path, path: Path) -> None:
        """The smallest types are refused without one."""
        tensors = [each for each in self.gguf.GGUFReader(model).tensors if len(each.shape) > 1]
        with path.open("wb") as file:
            file.write(struct.pack("<i", len(tensors)))
            for tensor in tensors:
                count = int(tensor.n_elements // tensor.shape[1])
                file.write(struct.pack("<i", len(tensor.name)) + tensor.name.encode())
                file.write(struct.pack("<ii", 1, count) + numpy.ones(count, "<f4").tobytes())

    def decode(self, path: Path) -> dict[str, Any]:
        """Each tensor's values, in one row."""
        tensors = self.gguf.GGUFReader(path).tensors
        decode = self.gguf.quants.dequantize
        return {each.name: decode(each.data, each.tensor_type).reshape(-1) for each in tensors}

    def types(self, path: Path) -> set[str]:
        return {tensor.tensor_type.name for tensor in self.gguf.GGUFReader(path).tensors}


def run_converter(arguments: list[str], is_older: bool) -> None:
    converter: Any = importlib.import_module("convert_hf_to_gguf")
    base: Any = importlib.import_module("conversion.base")
    qwen: Any = importlib.import_module("conversion.qwen")
    # It knows vocabularies by their hashes and special tokens, and the fixtures have their own.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for module in ("chatglm", "deepseek", "gemma", "glm", "gpt_oss", "phi", "qwen"):
        for family in vars(importlib.import_module(f"conversion.{module}")).values():
            if isinstance(family, type) and issubclass(family, base.TextModel):
                patched: Any = family
                patched.set_vocab = base.TextModel._set_vocab_gpt2
    read_config = base.ModelBase.load_hparams

    # transformers renames Qwen3.8-Flash-Next's attention, and it knows only the published name.
    def as_published(*given: Any) -> Any:
        config = read_config(*given)
        if kinds := config.get("layer_types"):
            config["layer_types"] = [kind.replace("indexed_", "full_") for kind in kinds]
        return config

    base.ModelBase.load_hparams = staticmethod(as_published)
    if is_older:
        qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    converter.logging.disable(converter.logging.WARNING)
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    converter.main()
