"""Holds `sluice tokenize` to the test texts beside llama.cpp's vocabularies.

Usage: check_vocabularies.py SLUICE LLAMA_CPP_SOURCE/models
"""

import json
import subprocess
import sys
import unicodedata
from pathlib import Path

VOCABULARIES = ["gemma-4", "gpt-2", "phi-3", "llama-bpe", "llama-spm", "qwen2", "qwen35"]
SEPARATOR = "\n__ggml_vocab_test__\n"


def tokenize(sluice: str, vocabulary: Path, text: str) -> list[int]:
    command = [
        sluice,
        "tokenize",
        str(vocabulary),
        "--raw",
        "--no-bos",
        "--json",
        f"--prompt={text}",
    ]
    return list(json.loads(subprocess.check_output(command))["token_ids"])


def count_faults(sluice: str, vocabulary: Path) -> int:
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().split(SEPARATOR)[:-1]
    lines = Path(f"{vocabulary}.out").read_text().split("\n")[: len(texts)]
    faults = composed = 0
    for text, line in zip(texts, lines, strict=True):
        expected = [int(word) for word in line.split()]
        # transformers composes Qwen's text first, and llama.cpp does not.
        if "qwen" in vocabulary.name and not unicodedata.is_normalized("NFC", text):
            expected = tokenize(sluice, vocabulary, unicodedata.normalize("NFC", text))
            composed += 1
        if (found := tokenize(sluice, vocabulary, text)) != expected:
            print(f"{text!r}: {found}, not {expected}")
            faults += 1
    print(f"{vocabulary.name}: {len(texts) - faults} of {len(texts)} right; {composed} composed")
    return faults


if __name__ == "__main__":
    binary, folder = sys.argv[1:]
    files = [Path(folder, f"ggml-vocab-{name}.gguf") for name in VOCABULARIES]
    sys.exit(min(1, sum(count_faults(binary, file) for file in files)))
