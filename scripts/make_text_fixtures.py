#!/usr/bin/env python3
"""Writes tests/data/text: small vocabularies, and what the Python libraries do with them.

The templates in that folder are written by hand. Needs transformers, sentencepiece and tiktoken.
"""

import base64
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
from check_templates import CHATS, VARIABLES, reference
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).resolve().parent.parent / "tests" / "data" / "text"
CORPUS = [
    "What is the capital of France? The capital of France is Paris, and the people say hello.",
    "A philosopher's river runs 1234567 miles; it'll carry 2024 boats past the café and people.",
    "user assistant system: think about the weather, then answer.    Be brief.",
    "你好，世界。今天的天气很好。 eop reopen leopard sop",
]
TEXTS = [
    "",
    "What is the capital of France?",
    "  two spaces,\ta tab\r\nand    lines\n\n ",
    "The people's philosopher:   1234567 boats, 2024, IT'LL do▁",
    "café cafe\u0301 你好，世界 🙂𝄞 <br> \U00020000",
]
GLM_MASKS = ["[MASK]", "[gMASK]", "[sMASK]"]
GLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
GLM_TURNS = "{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    data = (
        content
        if isinstance(content, bytes)
        else json.dumps(content, ensure_ascii=False).encode() + b"\n"
    )
    path.write_bytes(data)


def template(name: str) -> str:
    return (ROOT / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def byte_level() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = BpeTrainer(
        vocab_size=400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "<tool_result>")]
    )
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=99)
    return tokenizer


def prepending() -> Any:
    """Llama 2's kind: the normalizer puts a space before every stretch of text."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>"]
    reserved = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    trained.train_from_iterator(
        CORPUS, BpeTrainer(vocab_size=400, special_tokens=reserved, show_progress=False)
    )
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.add_special_tokens(
        [AddedToken("[ASK]", rstrip=True), AddedToken("[/ASK]", lstrip=True)]
    )
    tokenizer.add_special_tokens([AddedToken("<pad>", normalized=True)])
    return tokenizer


def write_for_transformers(
    name: str, tokenizer: Any, model_type: str, config: dict[str, Any]
) -> None:
    folder = ROOT / name
    write(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    write(folder / "tokenizer_config.json", config)
    write(folder / "config.json", {"model_type": model_type})
    loaded = AutoTokenizer.from_pretrained(folder)
    raw = [
        (text, loaded(text).input_ids)
        for text in [*TEXTS, "a<|im_end|>b</s> c [ASK]  d <pad><|late|>"]
    ]
    chats = [
        (chat, loaded.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        for chat in CHATS
    ]
    decoded = [(ids, loaded.decode(ids, skip_special_tokens=True)) for _, ids in raw[: len(TEXTS)]]
    write(
        folder / "expected.json",
        {"end": loaded.eos_token_id, "raw": raw, "chats": chats, "decoded": decoded},
    )


def write_original(
    name: str,
    config: dict[str, str],
    encode: Callable[[str], list[int]],
    decode: Callable[[list[int]], str],
    specials: dict[str, int],
    prefix: list[str],
    end: int,
) -> None:
    """As these families' own code does: cut at special tokens, and encode the text between them."""

    def with_specials(text: str) -> list[int]:
        names = (rf"\b{token}\b" if token.isalpha() else re.escape(token) for token in specials)
        parts = re.split(f"({'|'.join(names)})", text)
        return [
            id_
            for part in parts
            for id_ in ([specials[part]] if part in specials else encode(part))
        ]

    first = [specials[token] for token in prefix]
    raw = [
        (text, first + with_specials(text)) for text in [*TEXTS, " a ".join(list(specials)[-14:])]
    ]
    source = config.get("chat_template")
    chats = (
        [(chat, with_specials(reference(source, chat, {})["text"])) for chat in CHATS]
        if source
        else []
    )
    decoded = [(first + encode(text), decode(encode(text))) for text in TEXTS]
    write(ROOT / name / "tokenizer_config.json", config)
    write(
        ROOT / name / "expected.json", {"end": end, "raw": raw, "chats": chats, "decoded": decoded}
    )


def write_chatglm(name: str, tidy_spaces: bool) -> None:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=tidy_spaces,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<br>"],
        minloglevel=2,
    )
    write(ROOT / name / "tokenizer.model", file.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    assert model.piece_to_id("eop") != model.unk_id(), (
        "a piece should be spelled like a special token"
    )
    specials = dict(
        zip([*GLM_MASKS, "sop", "eop", *GLM_ROLES], itertools.count(model.vocab_size()))
    )
    config = {"tokenizer_class": "ChatGLMTokenizer", "chat_template": "[gMASK]sop" + GLM_TURNS}
    write_original(
        name, config, model.encode, model.decode, specials, ["[gMASK]", "sop"], model.eos_id()
    )


def write_tiktoken_families() -> None:
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = byte_level().get_vocab(with_added_tokens=False)
    ranks = {
        bytes(byte_of[c] for c in token): vocabulary[token]
        for token in sorted(vocabulary, key=vocabulary.get)
    }
    file = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())

    def family(pattern: str, tokens: list[str]) -> tuple[tiktoken.Encoding, dict[str, int]]:
        encoding = tiktoken.Encoding(
            "fixture", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        return encoding, dict(zip(tokens, itertools.count(len(ranks))))

    media = [
        f"<|{side}_of_{medium}|>" for medium in ("image", "video") for side in ("begin", "end")
    ]
    glm, specials = family(
        GLM4_PATTERN, ["<|endoftext|>", *GLM_MASKS, "<sop>", "<eop>", *GLM_ROLES, *media]
    )
    write(ROOT / "glm4" / "tokenizer.model", file)
    config = {"tokenizer_class": "ChatGLM4Tokenizer", "chat_template": "[gMASK]<sop>" + GLM_TURNS}
    write_original(
        "glm4", config, glm.encode, glm.decode, specials, ["[gMASK]", "<sop>"], len(ranks)
    )

    extras = [f"<|extra_{index}|>" for index in range(205)]
    qwen, specials = family(
        GLM4_PATTERN.replace("{1,3}", ""), ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *extras]
    )
    write(ROOT / "qwen" / "qwen.tiktoken", file)

    def encode(text: str) -> list[int]:
        return list(qwen.encode(unicodedata.normalize("NFC", text)))

    write_original(
        "qwen", {"tokenizer_class": "QWenTokenizer"}, encode, qwen.decode, specials, [], len(ranks)
    )


def write_renderings() -> None:
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    cases = [(chat, tokens) for chat in CHATS] + [
        (CHATS[0], tokens | extra) for extra in VARIABLES[1:5]
    ]
    renderings = [
        {"template": path.name, "messages": chat, "variables": variables}
        | reference(template(path.stem), chat, variables)
        for path in sorted((ROOT / "templates").glob("*.jinja"))
        for chat, variables in cases
    ]
    write(ROOT / "templates" / "expected.json", renderings)


def main() -> None:
    late = {"content": "<|late|>", "special": True}
    late |= dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    config_only = {"added_tokens_decoder": {"405": late}, "chat_template": template("turns")}
    write_for_transformers("byte-level", byte_level(), "llama", config | config_only)

    digits = byte_level()
    digits.normalizer = None
    steps = [pre_tokenizers.Digits(individual_digits=True), digits.pre_tokenizer]
    digits.pre_tokenizer = pre_tokenizers.Sequence(steps)
    gpt2 = {"tokenizer_class": "GPT2Tokenizer", "bos_token": None, "unk_token": None}
    write_for_transformers(
        "digits", digits, "llama", config | gpt2 | {"chat_template": template("turns")}
    )

    llama = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "chat_template": [
            {"name": "other", "template": ""},
            {"name": "default", "template": template("instructions")},
        ],
    }
    write_for_transformers("mistral", prepending(), "mistral", llama)
    write_for_transformers("llama2", prepending(), "llama", llama)
    write_for_transformers("llama2-legacy", prepending(), "llama", llama | {"legacy": True})
    write_chatglm("chatglm", tidy_spaces=False)
    write_chatglm("chatglm-tidy", tidy_spaces=True)
    write_tiktoken_families()
    write_renderings()


if __name__ == "__main__":
    main()
