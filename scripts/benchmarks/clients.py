"""What a server earns by sharing passes and prefixes."""

import itertools
import json
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..serving import serving
from .binary import Sluice
from .speculation import GREEDY, PROMPTS, slow_flags

CLIENTS = 8


def post(url: str, **body: object) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as answer:
        return json.load(answer)


def clients(sluice: Sluice, model: str) -> None:
    """Eight clients at once against the same eight in turn, with a slow source and no drafts."""
    flags = (*slow_flags(sluice, model), "-n", 8, "--draft", "none")

    def serve(at_once: int) -> tuple[list[str], float]:
        with serving(sluice.path, model, *flags) as url, ThreadPoolExecutor(at_once) as pool:

            def ask(number: int) -> str:
                prompt = f"{number} is a number that"
                answer = post(f"{url}/completions", prompt=prompt, max_tokens=8)
                return str(answer["choices"][0]["text"])

            start = time.perf_counter()
            return list(pool.map(ask, range(CLIENTS))), time.perf_counter() - start

    together, quick = serve(CLIENTS)
    alone, slow = serve(1)
    same = sum(ours == theirs for ours, theirs in zip(together, alone, strict=True))
    print(
        f"{CLIENTS} clients: {slow / quick:.2f}x the tokens a second of one; {same} answers equal"
    )


def drafting_clients(sluice: Sluice, model: str, draft: str) -> None:
    """Three clients at once from a slow source, with a drafter and without."""
    flags = slow_flags(sluice, model)

    def seconds(drafter: str) -> float:
        with serving(sluice.path, model, *flags, "--draft", drafter) as url:

            def ask(prompt: str) -> None:
                messages = [{"role": "user", "content": prompt}]
                post(f"{url}/chat/completions", messages=messages, max_tokens=24)

            start = time.perf_counter()
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(ask, PROMPTS[:3]))
            return time.perf_counter() - start

    print(f"three clients: drafts give {seconds('none') / seconds(draft):.2f}x")


def conversations(sluice: Sluice, model: str) -> None:
    """How much of its prompts a server reuses, when eight conversations take turns."""
    systems = [f"{number}: you answer {'very ' * 60}briefly." for number in range(CLIENTS)]
    talks = [[{"role": "system", "content": system}] for system in systems]
    known = [0] * CLIENTS
    reused = reusable = 0
    with serving(sluice.path, model, "--temp", 0, "--draft", "none") as url:
        for prompt, (index, messages) in itertools.product(PROMPTS[:3], enumerate(talks)):
            messages.append({"role": "user", "content": prompt})
            answer = post(f"{url}/chat/completions", messages=messages, max_tokens=6)
            messages.append(answer["choices"][0]["message"])
            if known[index]:
                reused += min(
                    answer["usage"]["prompt_tokens_details"]["cached_tokens"], known[index]
                )
                reusable += known[index]
            known[index] = answer["usage"]["prompt_tokens"]
    print(f"of the last turn's prompt, the next reuses {reused / reusable:.1%}")


def token_times(url: str) -> Iterator[float]:
    body = {"prompt": "Once upon a time", "max_tokens": 2000, "stream": True}
    with urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode()) as events:
        yield from (time.perf_counter() for line in events if line.startswith(b"data:"))


def gaps(sluice: Sluice, model: str) -> None:
    """The gaps in one client's stream while another's prompt of 1,500 tokens is computed."""
    with serving(sluice.path, model, *GREEDY, "--draft", "none") as url:
        stream = token_times(url)
        times = list(itertools.islice(stream, 24))
        plain = statistics.median(late - early for early, late in itertools.pairwise(times))
        body = {"prompt": " water" * 1500, "max_tokens": 1}
        other = threading.Thread(target=post, args=[f"{url}/completions"], kwargs=body)
        other.start()
        times = [times[-1], next(stream)]
        while other.is_alive():
            times.append(next(stream))
    ratios = sorted((late - early) / plain for early, late in itertools.pairwise(times))
    print(
        f"{len(ratios)} gaps over {times[-1] - times[0]:.1f} s, in plain passes:",
        f"median {statistics.median(ratios):.1f},",
        f"95th percentile {ratios[len(ratios) * 19 // 20]:.1f}, longest {ratios[-1]:.1f}",
    )
