"""What describes a fixture."""

from dataclasses import dataclass
from typing import Literal

from .checkpoint import Json
from .fp8 import Fp8
from .layouts import Layout
from .packing import CompressedTensors, Mxfp4
from .quantize import Quantization


@dataclass(frozen=True)
class Fixture:
    # The transformers class, and the arguments of its (text) config.
    architecture: str
    config: Json
    dtype: str = "bfloat16"
    quantization: Quantization | None = None
    fp8: Fp8 | None = None
    packing: Mxfp4 | CompressedTensors | None = None
    # For a mixture of experts: one tensor for each expert's matrix, or all of a layer's in two.
    experts: Literal["separate", "fused"] | None = None
    shard_bytes: int | None = None
    # Rows of the embedding beyond the tokenizer's last token.
    vocabulary_padding: int = 0
    # Both the tokenizer and the chat template write a BOS.
    bos: bool = False
    # Two end tokens in generation_config.json, of which config.json knows one.
    end_token_list: bool = False
    # transformers 4's config spelling, and the template inside tokenizer_config.json.
    version_4: bool = False
    # Entries of config.json that real checkpoints have and transformers no longer writes.
    config_entries: Json | None = None
    # The config of a vision tower; such a checkpoint also carries `mtp.*`.
    vision: Json | None = None
    # The rest of a multimodal config whose pictures Sluice refuses.
    around_text: Json | None = None
    # It has a preprocessor, a template that places pictures, and answers to them.
    sees: bool = False
    # Saved again as a text model, which drops the tower and keeps `model.language_model.`.
    drop_vision: bool = False
    # An original layout to write in place of transformers' own.
    layout: Layout | None = None
    # The lengths in tokens of a text to score and of its windows.
    perplexity: tuple[int, int] | None = None
    # Changed when the checks refuse the weights that a fixture's name gives.
    seed: int = 0
