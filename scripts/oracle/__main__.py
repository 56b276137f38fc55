"""The command line."""

import argparse
import subprocess
from pathlib import Path

import torch
import transformers

from . import (
    catalog,
    checkpoint,
    compare,
    embeddings,
    expected,
    family_catalog,
    fixtures,
    gguf_fixtures,
    mtp,
    pictures,
    precision,
    quantize,
    quantize_fixtures,
    real_width,
    reference,
    scripted,
)
from .gguf_catalog import CONVERSIONS
from .llama_cpp import LlamaCpp

FIXTURES = catalog.FIXTURES | family_catalog.FAMILIES | family_catalog.PACKED
TEST_DATA = Path(__file__).resolve().parents[2] / "tests" / "data"
MODEL_HELP = "a folder or a Hugging Face id"


def write_fixtures(args: argparse.Namespace) -> None:
    unknown = [name for name in args.names if name not in FIXTURES]
    if unknown:
        raise ValueError(f"no fixture named {unknown[0]}; choose from {', '.join(FIXTURES)}")
    for name in args.names or FIXTURES:
        print(f"{name}: {fixtures.write(name, FIXTURES[name], TEST_DATA / 'fixtures')}", flush=True)


def write_gguf_fixtures(args: argparse.Namespace) -> None:
    tools = LlamaCpp(args.llama_cpp)
    for name in args.names or [*CONVERSIONS, "mtp", "blocks"]:
        if name == "mtp":
            gguf_fixtures.write_mtp(tools, TEST_DATA)
        elif name == "blocks":
            gguf_fixtures.write_blocks(tools, TEST_DATA / "blocks")
        else:
            summary = gguf_fixtures.write(tools, name, CONVERSIONS[name], TEST_DATA / "fixtures")
            print(f"{name}: {summary}", flush=True)


def write_quantize_fixtures(_: argparse.Namespace) -> None:
    quantize_fixtures.write(TEST_DATA / "quantize")


def write_mtp_fixtures(_: argparse.Namespace) -> None:
    print(mtp.write(TEST_DATA))


def write_pictures(_: argparse.Namespace) -> None:
    pictures.write_files()


def write_scripted_fixture(_: argparse.Namespace) -> None:
    scripted.write(TEST_DATA / "scripted")


def write_expected(args: argparse.Namespace) -> None:
    folder = checkpoint.locate(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    cases = expected.find_cases(reference.load(folder), tokenizer, args.tokens)
    expected.write(args.output, cases)


def write_nf4(args: argparse.Namespace) -> None:
    folder = checkpoint.locate(args.model)
    if args.output.exists() and any(args.output.iterdir()):
        raise ValueError(f"{args.output} is not empty; name a new folder")
    quantize.load(folder, quantize.NF4_DOUBLE, "bfloat16").save_pretrained(args.output)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(args.output)


def print_perplexity(args: argparse.Namespace) -> None:
    folder = checkpoint.locate(args.model)
    # Decoded from bytes, so that line ends stay as they are in the file.
    text = args.file.read_bytes().decode("utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    print(f"{reference.perplexity(reference.load(folder), ids, args.window):.6f}")


def check_real_width(args: argparse.Namespace) -> None:
    real_width.check(args.sluice, args.preset, args.scratch)


def check_compressed(args: argparse.Namespace) -> None:
    folder = checkpoint.locate(args.model)
    compare.compressed(args.sluice, folder, args.kind, args.head, args.scratch)


def compare_precisions(args: argparse.Namespace) -> None:
    folder = checkpoint.locate(args.model)
    text = Path(__file__).with_name("sample.txt")
    precision.compare(args.sluice, folder, args.gguf, args.llama_perplexity, text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.oracle")
    parser.add_argument("--threads", type=int, default=1, help="torch threads (default: 1)")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("fixtures", help="write the checkpoints in tests/data/fixtures")
    command.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    command.set_defaults(run=write_fixtures)

    command = commands.add_parser("gguf-fixtures", help="write those that llama.cpp converts")
    command.add_argument("llama_cpp", type=Path, help="a folder with its `bin` and its `source`")
    command.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    command.set_defaults(run=write_gguf_fixtures)

    command = commands.add_parser("quantize-fixtures", help="write tests/data/quantize")
    command.set_defaults(run=write_quantize_fixtures)

    command = commands.add_parser("mtp-fixtures", help="train and write the model with an MTP head")
    command.set_defaults(run=write_mtp_fixtures)

    command = commands.add_parser(
        "scripted-fixture", help="write the model that recites tool calls"
    )
    command.set_defaults(run=write_scripted_fixture)

    command = commands.add_parser(
        "pictures", help="write tests/data/pictures, which fixtures look at"
    )
    command.set_defaults(run=write_pictures)

    command = commands.add_parser("embeddings", help="write tests/data/embeddings.json")
    command.set_defaults(run=lambda _: embeddings.write(TEST_DATA))

    command = commands.add_parser("expected", help="write a model's greedy answers as JSON")
    command.add_argument("model", help=MODEL_HELP)
    command.add_argument("output", type=Path)
    command.add_argument("--tokens", type=int, default=12, help="for each answer (default: 12)")
    command.set_defaults(run=write_expected)

    command = commands.add_parser("nf4", help="save a double-quantized NF4 copy of a model")
    command.add_argument("model", help=MODEL_HELP)
    command.add_argument("output", type=Path)
    command.set_defaults(run=write_nf4)

    command = commands.add_parser("perplexity", help="print a text's perplexity in float32")
    command.add_argument("model", help=MODEL_HELP)
    command.add_argument("file", type=Path)
    command.add_argument("--window", type=int, default=512, help="in tokens (default: 512)")
    command.set_defaults(run=print_perplexity)

    binary = argparse.ArgumentParser(add_help=False)
    binary.add_argument("--sluice", type=Path, default="target/release/sluice", help="the binary")
    binary.add_argument("--scratch", type=Path, help="a folder for temporary checkpoints")

    summary = "compare a real-width layer and head (needs 6 GB of disk and 16 GiB of RAM)"
    command = commands.add_parser("real-width", parents=[binary], help=summary)
    command.add_argument("preset", choices=real_width.CHANGES)
    command.set_defaults(run=check_real_width)

    summary = "check a compressed copy against transformers and bitsandbytes"
    command = commands.add_parser("compressed", parents=[binary], help=summary)
    command.add_argument("model", help=MODEL_HELP)
    command.add_argument("kind", choices=["4bit", "8bit"])
    command.add_argument("--head", action="store_true", help="with --compress-head")
    command.set_defaults(run=check_compressed)

    summary = "measure the CPU's precisions and llama.cpp against transformers"
    command = commands.add_parser("precision", parents=[binary], help=summary)
    command.add_argument("model", help=f"for its tokenizer: {MODEL_HELP}")
    command.add_argument("gguf", type=Path)
    command.add_argument("llama_perplexity", type=Path)
    command.set_defaults(run=compare_precisions)
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        args.run(args)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
