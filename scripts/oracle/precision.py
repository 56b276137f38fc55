"""How far the CPU's two precisions, and llama.cpp, are from transformers on one GGUF file."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 128
# llama.cpp keeps a window's second half. These prompts are also long enough for `fast`.
LENGTHS = range(WINDOW // 2 + 1, WINDOW, 4)


def llama_cpp_windows(perplexity: Path, gguf: Path, text: Path) -> list[tuple[list[int], Any]]:
    """Each window's tokens, with the log-probabilities after each token of its second half."""
    with tempfile.NamedTemporaryFile() as file:
        flags = ["-m", gguf, "-f", text, "-c", WINDOW, "--kl-divergence-base", file.name]
        subprocess.run(
            [str(word) for word in [perplexity, *flags]], check=True, capture_output=True
        )
        data = Path(file.name).read_bytes()
    _, vocabulary, count = numpy.frombuffer(data, numpy.int32, 3, len("_logits_"))
    tokens = numpy.frombuffer(data, numpy.int32, count * WINDOW, 20).reshape(count, WINDOW)
    rows = numpy.frombuffer(data, numpy.uint16, offset=20 + tokens.nbytes)
    rows = rows.reshape(count, WINDOW // 2 - 1, -1)
    # A row is a scale and a minimum, and then a code for each token.
    factors = rows[..., :4].copy().view(numpy.float32)
    logprobs = factors[..., :1] * rows[..., 4 : 4 + vocabulary] + factors[..., 1:]
    return list(zip(tokens.tolist(), logprobs, strict=True))


def compare(sluice: Path, folder: Path, gguf: Path, perplexity: Path, text: Path) -> None:
    """The error is that of the log-probability of the token that each would choose."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        gguf.parent, gguf_file=gguf.name, dtype=torch.float32
    )
    errors: dict[str, list[float]] = {"exact": [], "fast": [], "llama.cpp": []}
    for ids, theirs in llama_cpp_windows(perplexity, gguf, text):
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        for length in LENGTHS:
            row = theirs[length - 1 - WINDOW // 2]
            chosen = {"llama.cpp": (int(row.argmax()), float(row.max()))}
            for precision in ("exact", "fast"):
                flags = [
                    "--device",
                    "cpu",
                    "--precision",
                    precision,
                    "--temp",
                    "0",
                    "--ignore-eos",
                    "-n",
                    "1",
                ]
                command = [str(sluice), "run", str(gguf), "--raw", "--json", *flags]
                output = subprocess.check_output([*command, "-p", tokenizer.decode(ids[:length])])
                report = json.loads(output)
                if report["prompt_ids"] != ids[:length]:
                    break
                chosen[precision] = (report["token_ids"][0], report["logprobs"][0])
            else:
                for name, (token, logprob) in chosen.items():
                    errors[name].append(abs(logprob - float(expected[length - 1, token])))
    for name, own in errors.items():
        print(f"{name}: mean {numpy.mean(own):.4f}, worst {max(own):.4f}, of {len(own)} tokens")
