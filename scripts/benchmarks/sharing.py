"""The CPU beside a GPU: `auto` against fixed shares, and against what `plan` predicts."""

import statistics

from .binary import Sluice

SHARES = ("auto", "0", "0.5", "0.75", "1")


def shares(sluice: Sluice, model: str, vram: str, link_limit: str, rounds: int) -> None:
    """The shares take turns. One that is half as slow again as the best gets a single turn."""
    flags = ("--vram", vram, "--link-limit", link_limit, "--draft", "none")
    plan = sluice("plan", model, *flags)
    placement = plan["placement"]
    print(f"{placement['vram_bytes'] / plan['bytes_per_token']:.0%} of the weights are in VRAM")

    def seconds(rows: int, share: str) -> float:
        if rows == 1:
            return 1 / sluice.decode_rate(
                model, 4 if share == "0" else 12, *flags, "--cpu-share", share
            )
        row = sluice.bench(model, rows, 0, *flags, "--cpu-share", share)
        return rows / float(row["prompt_tokens_per_second"]["mean"])

    for predicted in plan["passes"]:
        rows = predicted["rows"]
        times = {share: [seconds(rows, share)] for share in SHARES}
        quickest = min(own[0] for own in times.values())
        for _ in range(rounds - 1):
            for share, own in times.items():
                if own[0] < 1.5 * quickest or share == "auto":
                    own.append(seconds(rows, share))
        medians = {share: statistics.median(own) for share, own in times.items()}
        auto = medians.pop("auto")
        best = min(medians, key=lambda share: medians[share])
        print(
            f"{rows} rows: auto takes {auto:.3f} s,",
            f"{auto / medians[best]:.2f}x the best share ({best});",
            f"share 0 takes {medians['0'] / auto:.1f}x that,",
            f"and plan predicts {predicted['seconds'] / auto:.2f}x",
            flush=True,
        )
