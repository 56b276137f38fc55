"""Runs the `sluice` binary and reads its JSON."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any


def output_json(*command: object) -> Any:
    run = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if run.returncode != 0:
        raise SystemExit(run.stderr)
    return json.loads(run.stdout)


@dataclass
class Sluice:
    path: str
    adapter: str = ""

    def __call__(self, *arguments: object) -> Any:
        report = output_json(self.path, *arguments, "--json")
        if not self.adapter:
            device = report["device"]
            self.adapter = device["name"] + (", a software adapter" if device["software"] else "")
            print(f"on {self.adapter}")
        return report

    def bench(self, model: str, prompt: int, tokens: int, *flags: object) -> Any:
        """One setup's row of `bench model`."""
        work = ("-p", prompt, "-n", tokens, "-r", 1, "--setups", "as-given")
        return self("bench", "model", model, *work, *flags)["results"][0]

    def decode_rate(self, model: str, tokens: int, *flags: object) -> float:
        return float(self.bench(model, 0, tokens, *flags)["tokens_per_second"]["mean"])
