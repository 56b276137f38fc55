"""Checks of the binary against transformers, on checkpoints too large or too many to commit."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from transformers import AutoConfig

from . import checkpoint, quantize, reference

TOLERANCE = 0.05


def generate(sluice: Path, model: Path, tokens: int, *flags: str) -> checkpoint.Json:
    options = ["--raw", "-p", "Water flows", "-n", str(tokens), "--ignore-eos", "--temp", "0"]
    command = [str(sluice), "run", str(model), *options, "--json", *flags]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def check(name: str, report: checkpoint.Json, model: Any) -> None:
    """The report's tokens must be the model's greedy ones, with its log-probabilities."""
    tokens = report["token_ids"]
    ids = torch.tensor([report["prompt_ids"] + tokens[:-1]])
    best = model(ids, logits_to_keep=len(tokens)).logits[0].float().log_softmax(-1).max(-1)
    error = float((best.values - torch.tensor(report["logprobs"])).abs().max())
    print(f"{name} on {report['device']['name']}: {tokens}, log-probabilities within {error:.5f}")
    if best.indices.tolist() != tokens or not error <= TOLERANCE:
        raise ValueError(f"transformers gives {best.indices.tolist()}, {best.values.tolist()}")


def load_quantized(folder: Path) -> Any:
    """As a user loads it. Every tensor must find its place, and the skip list must be right."""
    model, faults = checkpoint.model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, device_map="cpu", output_loading_info=True
    )
    if any(faults.values()):
        raise ValueError(f"transformers does not load all of {folder}: {faults}")
    for name, module in model.named_modules():
        expects_codes = isinstance(module, Linear4bit | Linear8bitLt)
        if (
            isinstance(module, torch.nn.Linear)
            and expects_codes == module.weight.is_floating_point()
        ):
            raise ValueError(f"the skip list of {folder} is wrong about {name}")
    return model


def compressed(sluice: Path, model: Path, kind: str, head: bool, scratch: Path | None) -> None:
    """A compressed copy must load in transformers whole, and answer as it does in Sluice."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        flags = ["--compression", kind, "--shard-dir", name, *["--compress-head"] * head]
        report = generate(sluice, model, 4, *flags)
        (folder,) = Path(name).iterdir()
        loaded = load_quantized(folder)
        # What transformers placed in its layers is decoded here, since bitsandbytes' CPU kernels
        # fail on some shapes and its int8 product also rounds the activations.
        config = AutoConfig.from_pretrained(folder)
        del config.quantization_config
        weights = checkpoint.dequantize(loaded.state_dict(), rounded=False)
        check(f"{model.name} {kind}", report, reference.build(config, weights))
        if not head:
            compare_bytes(checkpoint.read_tensors(model), checkpoint.read_tensors(folder), kind)


def compare_bytes(source: checkpoint.Tensors, ours: checkpoint.Tensors, kind: str) -> None:
    """The codes must be bitsandbytes'. The mean of the scales depends on the order of summing,
    so a tensor that follows from it is only counted."""
    names = [name for name in source if not ours[name].is_floating_point()]
    form = quantize.NF4_DOUBLE if kind == "4bit" else quantize.Quantization("int8")
    theirs = quantize.quantize_tensors(source, names, form)
    if theirs.keys() != ours.keys():
        raise ValueError(f"only one side has {sorted(theirs.keys() ^ ours.keys())}")
    different = [name for name in ours if not torch.equal(ours[name], theirs[name])]
    print(f"{len(ours) - len(different)} of {len(ours)} tensors equal bitsandbytes'")
    if wrong := [name for name in different if kind != "4bit" or name in source]:
        raise ValueError(f"these differ from bitsandbytes': {wrong}")
