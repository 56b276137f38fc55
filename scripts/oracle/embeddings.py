"""What sentence-transformers' two poolings make of a decoder's last hidden states."""

import json
from pathlib import Path

import torch
import transformers

from . import reference

FIXTURES = ["qwen3", "qwen3_5-text"]
TEXTS = ["The gate", "The keeper opens the gate at dawn, and the water rises. " * 12]


def write(test_data: Path) -> None:
    cases = []
    for name in FIXTURES:
        folder = test_data / "fixtures" / name
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = reference.load(folder).base_model
        states = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]
        for pooling, pooled in [
            ("lasttoken", [rows[-1] for rows in states]),
            ("mean_tokens", [rows.mean(0) for rows in states]),
        ]:
            vectors = torch.nn.functional.normalize(torch.stack(pooled)).double().round(decimals=5)
            cases.append({"fixture": name, "pooling": pooling, "vectors": vectors.tolist()})
    text = json.dumps({"texts": TEXTS, "cases": cases}) + "\n"
    (test_data / "embeddings.json").write_text(text, encoding="utf-8")
