"""This build beside an earlier one."""

import statistics

from .binary import Sluice
from .streaming import FROM_DISK

SETUPS: dict[str, tuple[object, ...]] = {
    "resident": ("--mode", "resident"),
    "from RAM": ("--mode", "stream"),
    "from the file cache": FROM_DISK,
    "from the disk": (*FROM_DISK, "--page-cache", "off"),
}


def beside(sluice: Sluice, model: str, earlier: str, rounds: int) -> None:
    """Prefill and decoding in each placement. The two binaries take turns."""
    other = Sluice(earlier)
    for name, flags in SETUPS.items():
        pairs = [
            (sluice.bench(model, 64, 12, *flags), other.bench(model, 64, 12, *flags))
            for _ in range(rounds)
        ]
        prefill, decode = (
            statistics.median(ours[field]["mean"] / theirs[field]["mean"] for ours, theirs in pairs)
            for field in ("prompt_tokens_per_second", "tokens_per_second")
        )
        print(f"{name}: prefill {prefill:.2f}x, decode {decode:.2f}x")
