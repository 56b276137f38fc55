"""What a schema costs, and what the prompt cache on disk saves."""

import json
import statistics
import tempfile
import time
from typing import Any

from ..serving import serving
from .binary import Sluice
from .clients import post

# Nearly every token is the model's own choice, so that forced ones do not flatter the figure.
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2000}},
    "required": ["story"],
}


def grammar(sluice: Sluice, model: str, rounds: int) -> None:
    """The time of a decoding pass with a schema over that without, greedy and sampled."""
    work = ("-p", "Write a long story as JSON.", "-n", 64, "--ignore-eos", "--draft", "none")

    def pass_seconds(*flags: object) -> float:
        report = sluice("run", model, *work, "--seed", 1, *flags)
        return float(report["tokens_per_pass"] / report["tokens_per_second"])

    for temperature in (0, 0.8):
        ratios = [
            pass_seconds("--temp", temperature, "--json-schema", json.dumps(STORY))
            / pass_seconds("--temp", temperature)
            for _ in range(rounds)
        ]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"temperature {temperature}: {statistics.median(ratios):.3f} ({spread})")


def restart(sluice: Sluice, model: str) -> None:
    """The first token after a prompt of 4,000, from a server that has computed it and a new one."""
    with tempfile.TemporaryDirectory() as folder:

        def ask() -> tuple[Any, float]:
            with serving(sluice.path, model, "--prompt-cache", folder, "--temp", 0) as url:
                prompt = ""
                while post(url.replace("/v1", "/tokenize"), content=prompt)["count"] < 4000:
                    prompt += f"Gate {len(prompt)} opens at dawn, and the water rises. "
                start = time.perf_counter()
                answer = post(f"{url}/completions", prompt=prompt, max_tokens=8, ignore_eos=True)
                after_first = answer["timings"]["predicted_ms"] / 1e3
                return answer, time.perf_counter() - start - after_first

        (first, slow), (second, quick) = ask(), ask()
    usage = second["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print(
        f"{usage['prompt_tokens']} tokens, {cached} cached:",
        f"{slow:.2f} s, then {quick:.2f} s, {slow / quick:.1f} times sooner;",
        f"the same answer: {first['choices'] == second['choices']}",
    )
