"""A GGUF mixture with random weights, which Sluice and llama.cpp both run."""

from .binary import Sluice

# Qwen3-30B-A3B's, but for the depth and the vocabulary.
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH = 12, 2048, 32, 4, 128
EXPERTS, CHOSEN, EXPERT_WIDTH, VOCABULARY = 128, 8, 768, 38_016


def write_mixture(_: Sluice, path: str) -> None:
    """Writes 4.3 GB in Q4_K."""
    import gguf
    import numpy

    random = numpy.random.default_rng(0)
    file = gguf.GGUFWriter(path, "qwen3moe")
    for key, size in {
        "block_count": LAYERS,
        "context_length": 8192,
        "embedding_length": HIDDEN,
        "feed_forward_length": EXPERT_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN,
        "expert_feed_forward_length": EXPERT_WIDTH,
    }.items():
        file.add_uint32(f"qwen3moe.{key}", size)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("llama")
    file.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        + [f"t{number}" for number in range(VOCABULARY - 259)]
    )
    file.add_token_types([2, 3, 3] + [6] * 256 + [1] * (VOCABULARY - 259))

    def matrix(name: str, *shape: int) -> None:
        blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // 256, 144), numpy.uint8)
        # With these scales the weights centre on zero.
        blocks[..., :4] = numpy.array([1e-4, 7.5e-4], numpy.float16).view(numpy.uint8)
        file.add_tensor(
            f"{name}.weight",
            blocks.reshape(*shape[:-1], -1),
            raw_dtype=gguf.GGMLQuantizationType.Q4_K,
        )

    def norm(name: str, width: int) -> None:
        file.add_tensor(f"{name}.weight", numpy.ones(width, numpy.float32))

    matrix("token_embd", VOCABULARY, HIDDEN)
    norm("output_norm", HIDDEN)
    for layer in (f"blk.{index}" for index in range(LAYERS)):
        for name, width in [
            ("attn", HIDDEN),
            ("ffn", HIDDEN),
            ("attn_q", HEAD_WIDTH),
            ("attn_k", HEAD_WIDTH),
        ]:
            norm(f"{layer}.{name}_norm", width)
        for name, heads in [("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)]:
            matrix(f"{layer}.attn_{name}", heads * HEAD_WIDTH, HIDDEN)
        matrix(f"{layer}.attn_output", HIDDEN, HEADS * HEAD_WIDTH)
        router = random.standard_normal((EXPERTS, HIDDEN), numpy.float32) / 45
        file.add_tensor(f"{layer}.ffn_gate_inp.weight", router)
        matrix(f"{layer}.ffn_gate_exps", EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_up_exps", EXPERTS, EXPERT_WIDTH, HIDDEN)
        matrix(f"{layer}.ffn_down_exps", EXPERTS, HIDDEN, EXPERT_WIDTH)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
