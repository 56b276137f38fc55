"""python -m scripts.benchmarks COMMAND; docs/performance.md has the figures."""

import argparse
import inspect
import os
from collections.abc import Callable

from . import (
    agents,
    clients,
    cpu,
    full_size,
    mixture,
    peers,
    release,
    sharing,
    speculation,
    streaming,
)
from .binary import Sluice

COMMANDS: list[Callable[..., None]] = [
    peers.llama_cpp,
    peers.airllm,
    cpu.cpu,
    cpu.cpu_decode,
    cpu.cpu_start,
    mixture.write_mixture,
    sharing.shares,
    streaming.limits,
    streaming.long_prompt,
    streaming.compressed,
    full_size.full_size,
    full_size.experts,
    clients.clients,
    clients.drafting_clients,
    clients.conversations,
    clients.gaps,
    agents.grammar,
    agents.restart,
    release.beside,
    speculation.tokens_a_pass,
    speculation.slow_source,
    speculation.resident_cost,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sluice", default="target/release/sluice", help="the binary")
    commands = parser.add_subparsers(required=True)
    for function in COMMANDS:
        command = commands.add_parser(
            function.__name__.replace("_", "-"), description=function.__doc__
        )
        command.set_defaults(function=function)
        for parameter in list(inspect.signature(function).parameters.values())[1:]:
            command.add_argument(parameter.name, type=parameter.annotation)
    # Those of the CPU name it.
    os.environ.setdefault("SLUICE_DEVICE", "0")
    arguments = vars(parser.parse_args())
    arguments.pop("function")(Sluice(arguments.pop("sluice")), **arguments)


if __name__ == "__main__":
    main()
