"""The CPU back end beside llama.cpp, built for the same processor."""

import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .binary import Sluice, output_json

ON_CPU = ("--device", "cpu")


def compare(name: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """The two take turns, so that a busy machine slows both."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    own, peer = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    ratio = statistics.median(own / peer for own, peer in pairs)
    print(f"{name}: {own:.1f} against {peer:.1f} tokens a second, {ratio:.2f}x", flush=True)


def compare_work(
    sluice: Sluice,
    model: str,
    peer: tuple[object, ...],
    rounds: int,
    work: tuple[int, int, int],
    *flags: str,
) -> None:
    """`work` is the tokens of the prompt, of the answer, and in the cache before them."""
    prompt, answer, depth = work
    sizes = ("-p", prompt, "-n", answer, "-d", depth, "-r", 8 if 0 < prompt <= 16 else 1)
    field = "prompt_tokens_per_second" if prompt else "tokens_per_second"

    def ours() -> float:
        report = sluice("bench", "model", model, *ON_CPU, *sizes, "--setups", "as-given", *flags)
        return float(report["results"][0][field]["mean"])

    def theirs() -> float:
        return float(output_json(*peer, *sizes, "-o", "json")[0]["avg_ts"])

    name = f"prompt of {prompt}" if prompt else f"decode after {depth}"
    compare(" ".join([name, *flags]), ours, theirs, rounds)


def peer_command(sluice: Sluice, gguf: str, llama_bench: str) -> tuple[object, ...]:
    threads = output_json(sluice.path, "devices", "--json")["cpu"]["threads"]
    return (llama_bench, "-m", gguf, "-t", threads)


def cpu(sluice: Sluice, model: str, gguf: str, llama_bench: str, rounds: int) -> None:
    """Decoding, a pass of 8 rows, and prefill in both precisions."""
    peer = peer_command(sluice, gguf, llama_bench)
    for work in [(0, 32, 0), (8, 0, 0), (256, 0, 0)]:
        compare_work(sluice, model, peer, rounds, work)
    compare_work(sluice, model, peer, rounds, (256, 0, 0), "--precision", "fast")


def cpu_decode(sluice: Sluice, gguf: str, llama_bench: str, depth: int, rounds: int) -> None:
    """Decoding after so many tokens."""
    compare_work(sluice, gguf, peer_command(sluice, gguf, llama_bench), rounds, (0, 32, depth))


def cpu_start(sluice: Sluice, gguf: str, llama_bench: str, rounds: int) -> None:
    """A whole process that loads the model and computes 16 tokens, and its memory."""

    def seconds(*command: object) -> float:
        start = time.perf_counter()
        subprocess.run([str(word) for word in command], check=True, capture_output=True)
        return time.perf_counter() - start

    ours = ("run", gguf, *ON_CPU, "--raw", "-p", " water" * 16, "-n", 1)
    theirs = (
        *peer_command(sluice, gguf, llama_bench),
        "-p",
        16,
        "-n",
        0,
        "-r",
        1,
        "--no-warmup",
        "-lm",
        "none",
    )
    pairs = [(seconds(sluice.path, *ours), seconds(*theirs)) for _ in range(rounds)]
    own, peer = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"first token: {own:.2f} s against {peer:.2f} s")
    beyond = sluice(*ours)["peak_rss_bytes"] - Path(gguf).stat().st_size
    print(f"peak RSS: {beyond >> 20} MiB more than the file")
