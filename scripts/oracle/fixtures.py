"""Writing one fixture: a small random checkpoint and its expected answers."""

import copy
import re
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers

from . import (
    adapters,
    checkpoint,
    checks,
    expected,
    fp8,
    pictures,
    prompts,
    quantize,
    reference,
    vocabulary,
    weights,
)
from .layouts import Layout
from .spec import Fixture

ANSWER_TOKENS = 8
MAX_BYTES = 360_000


def write(name: str, fixture: Fixture, root: Path) -> str:
    """Replaces `root/name` once every check has passed, and returns a summary."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name
        model, tokenizer = save(name, fixture, folder)
        rounded, unrounded = (read_back(fixture, model, folder, flag) for flag in (True, False))
        if fixture.fp8 and fixture.config["hidden_size"] % 32 == 0:
            fp8.require_same_in_transformers(folder, rounded)
        summary = write_answers(fixture, rounded, unrounded, tokenizer, folder)
        if fixture.vision and fixture.sees:
            processor = pictures.save_processor(fixture.vision["patch_size"], tokenizer, folder)
            pictures.write_answers(rounded, processor, ANSWER_TOKENS, folder)
            if (folder / "preprocessor_config.json").exists():
                pictures.write_resized(processor)
        adapters.write(name, rounded, unrounded, tokenizer, root.with_name("adapters"))
        size = sum(file.stat().st_size for file in folder.iterdir())
        if size > MAX_BYTES:
            raise ValueError(f"{name} takes {size} bytes; the limit is {MAX_BYTES}")
        shutil.rmtree(root / name, ignore_errors=True)
        shutil.copytree(folder, root / name, copy_function=shutil.copyfile)
    return f"{size // 1000} KB; {summary}"


def save(name: str, fixture: Fixture, folder: Path) -> tuple[Any, Any]:
    """Gives the model and its tokenizer."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + fixture.seed)
    tokenizer = vocabulary.train(
        fixture.config["vocab_size"] - fixture.vocabulary_padding,
        bos=fixture.bos,
        vision=fixture.vision is not None,
        parts=fixture.sees,
    )
    tokenizer = vocabulary.save(tokenizer, folder, template_in_config=fixture.version_4)
    model = make_model(fixture, tokenizer, generator)
    if fixture.layout:
        save_in_layout(fixture, fixture.layout, model, folder)
    elif fixture.experts or fixture.fp8 or fixture.packing:
        save_by_tensor(fixture, model, folder)
    else:
        spare = weights.prediction_head(model, generator) if fixture.vision else {}
        save_model(fixture, model, spare, folder, folder.with_name("unconverted"))
    return model, tokenizer


def make_model(fixture: Fixture, tokenizer: Any, generator: torch.Generator) -> Any:
    token_id = tokenizer.convert_tokens_to_ids
    ends = [token_id(vocabulary.END_OF_TURN), token_id(vocabulary.END_OF_TEXT)]
    settings = copy.deepcopy(fixture.config) | {
        "bos_token_id": token_id(vocabulary.BOS),
        "eos_token_id": ends[1:] if fixture.end_token_list else ends[0],
        "pad_token_id": None,
    }
    if fixture.vision:
        settings = {"text_config": settings, "vision_config": dict(fixture.vision)}
        settings |= {field: token_id(token) for field, token in vocabulary.VISION_TOKENS.items()}
    if fixture.around_text:
        settings["pad_token_id"] = ends[1]
        settings = {"text_config": settings} | copy.deepcopy(fixture.around_text)
    model_class = getattr(transformers, fixture.architecture)
    model = model_class(model_class.config_class(**settings))
    weights.randomize(model, generator)
    if fixture.end_token_list:
        model.generation_config = transformers.GenerationConfig(
            bos_token_id=token_id(vocabulary.BOS),
            eos_token_id=ends,
            do_sample=True,
            temperature=0.6,
            top_p=0.9,
        )
    return model.to(getattr(torch, fixture.dtype))


def save_model(
    fixture: Fixture, model: Any, spare: checkpoint.Tensors, folder: Path, source: Path
) -> None:
    """Saves the model to `folder`, by way of `source` if it has to be loaded to be converted."""
    if fixture.quantization:
        model.save_pretrained(source)
        model = quantize.load(source, fixture.quantization, fixture.dtype)
    if fixture.drop_vision:
        model.save_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(folder, max_shard_size=fixture.shard_bytes or MAX_BYTES)
    if spare and not fixture.drop_vision:
        tensors = checkpoint.read_tensors(folder) | spare
        checkpoint.write_tensors(folder / checkpoint.WEIGHTS, tensors)
    if fixture.quantization and fixture.shard_bytes:
        checks.require_split_state(folder)
    config = checkpoint.read_json(folder / "config.json")
    if fixture.version_4:
        spell_as_version_4(config)
    checkpoint.write_json(folder / "config.json", config | (fixture.config_entries or {}))


def save_by_tensor(fixture: Fixture, model: Any, folder: Path) -> None:
    """For what transformers cannot quantize on a CPU, or leaves in 16 bits: FP8 and experts."""
    model.save_pretrained(folder, save_original_format=fixture.experts != "fused")
    tensors = checkpoint.read_tensors(folder)
    config = checkpoint.read_json(folder / "config.json")
    if any(".experts.0." in name for name in tensors) != (fixture.experts == "separate"):
        raise ValueError(f"transformers did not save the experts {fixture.experts}")
    matrices = [name for name in tensors if re.search(r"(_proj\w*|\.w\d)(\.weight)?$", name)]
    if fixture.quantization:
        tensors = quantize.quantize_tensors(tensors, matrices, fixture.quantization)
        config["quantization_config"] = fixture.quantization.config(fixture.dtype).to_dict()
    if fixture.fp8:
        for name in matrices:
            tensors |= fixture.fp8.quantize(name, tensors[name])
        config["quantization_config"] = fixture.fp8.config()
    if fixture.packing:
        tensors = fixture.packing.pack(tensors, [name for name in matrices if "bias" not in name])
        config["quantization_config"] = fixture.packing.config()
    if fixture.version_4:
        spell_as_version_4(config)
    config |= fixture.config_entries or {}
    checkpoint.write_tensors(folder / checkpoint.WEIGHTS, tensors)
    checkpoint.write_json(folder / "config.json", config)


def spell_as_version_4(config: checkpoint.Json) -> None:
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    share = rope.pop("partial_rotary_factor", None)
    kind = rope.pop("rope_type")
    key = "rope_type" if kind == "llama3" else "type"
    config["rope_scaling"] = None if kind == "default" else rope | {key: kind}
    config["torch_dtype"] = config.pop("dtype")
    config["transformers_version"] = "4.44.0"
    config.pop("layer_types", None)
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    config.pop("partial_rotary_factor", None)
    if config["model_type"] == "phi3":
        config["partial_rotary_factor"] = share
        del config["rope_scaling"]["original_max_position_embeddings"]


def save_in_layout(fixture: Fixture, layout: Layout, model: Any, folder: Path) -> None:
    model.config.dtype = model.dtype
    config = layout.config(model.config)
    tensors = layout.from_transformers(model)
    if fixture.quantization:
        matrices = [
            name for name in tensors if name.startswith(layout.layers) and tensors[name].ndim == 2
        ]
        tensors = quantize.quantize_tensors(tensors, matrices, fixture.quantization)
        config["quantization_config"] = fixture.quantization.config(fixture.dtype).to_dict()
    checkpoint.write_tensors(folder / checkpoint.WEIGHTS, tensors)
    checkpoint.write_json(folder / "config.json", config)
    model.generation_config.save_pretrained(folder)


def read_back(fixture: Fixture, model: Any, folder: Path, rounded: bool) -> Any:
    """The saved checkpoint in float32; `model` lends an original layout its config and shapes."""
    if fixture.layout is None:
        return reference.load(folder, rounded=rounded)
    stored = checkpoint.dequantize(checkpoint.read_tensors(folder), rounded=rounded)
    config = copy.deepcopy(model.config)
    config.architectures = [fixture.architecture]
    return reference.build(config, fixture.layout.to_transformers(stored, model))


def write_answers(
    fixture: Fixture, model: Any, unrounded: Any, tokenizer: Any, folder: Path
) -> str:
    ends = set(tokenizer.convert_tokens_to_ids([vocabulary.END_OF_TURN, vocabulary.END_OF_TEXT]))

    def accept(case: expected.Case) -> bool:
        return (
            ends.isdisjoint(case.answer.token_ids)
            and checks.rounding_effect(unrounded, case) <= checks.MAX_ROUNDING_EFFECT
        )

    cases = expected.find_cases(model, tokenizer, ANSWER_TOKENS, accept)
    effect, mistake = checks.faintest_mistake(model, cases)
    perplexity = None
    if fixture.perplexity:
        length, window = fixture.perplexity
        text = next(prompts.excerpts(tokenizer, length))
        value = reference.perplexity(model, tokenizer(text).input_ids, window)
        perplexity = {"text": text, "window": window, "value": round(value, 3)}
    expected.write(folder / "expected.json", cases, perplexity)
    rounding = max(checks.rounding_effect(unrounded, case) for case in cases)
    return f"rounding moves it {rounding:.4f}, the faintest mistake ({mistake}) {effect:.2f}"
