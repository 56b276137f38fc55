#!/usr/bin/env python3
"""Checks that Sluice renders every *.jinja chat template under a folder as transformers does."""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

Messages = list[dict[str, str]]
Variables = dict[str, Any]

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <b>weather</b> & 気温",
        "parameters": {
            "type": "object",
            "properties": {"days": {"type": "number", "minimum": 0.5}},
        },
    },
}
VARIABLES: list[Variables] = [
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
    {"reasoning_effort": "low"},
    {"reasoning_effort": "unheard of"},
    {"preserve_thinking": False},
    {"tools": [TOOL]},
]


def chat(*turns: tuple[str, str]) -> Messages:
    return [{"role": role, "content": content} for role, content in turns]


CHATS = [
    chat(("user", "What is the capital of France?")),
    chat(("system", " Be brief.\n"), ("user", '\x1c Café, 你好! "1 < 2" & 🙂\r\n')),
    chat(
        ("user", "Hi"),
        ("assistant", "<think>\nA greeting.\n</think>\n\nHello. "),
        ("user", "And people?"),
    ),
    chat(
        ("system", ""), ("user", "Rain?"), ("assistant", "Let me see."), ("tool", '{"rain": "é"}')
    ),
]


def reference(source: str, messages: Messages, variables: Variables) -> dict[str, str]:
    """What transformers makes of a chat: its `text`, or the template's `error`."""
    try:
        texts, _ = render_jinja_template(
            [messages], chat_template=source, add_generation_prompt=True, **variables
        )
    except TypeError:
        # Python gave up, as on a loop over no tools, where Sluice may go on.
        return {}
    except TemplateError as error:
        # Only a template's own exception has the same words in both engines.
        return {"error": str(error) if type(error) is TemplateError else ""}
    return {"text": texts[0]}


def difference(sluice: str, template: Path, messages: Messages, variables: Variables) -> str | None:
    expected = reference(template.read_text(encoding="utf-8-sig"), messages, variables)
    if not expected:
        return None
    request = json.dumps({"messages": messages, "variables": variables}).encode()
    run = subprocess.run([sluice, "render-template", template], input=request, capture_output=True)
    text, complaint = run.stdout.decode(), run.stderr.decode()
    if "text" in expected:
        agrees = run.returncode == 0 and text == expected["text"]
    else:
        agrees = run.returncode == 1 and expected["error"] in complaint
    return (
        None
        if agrees
        else f"  {request.decode()}\n  transformers: {expected}\n  sluice: {text!r} {complaint}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--sluice", default="target/release/sluice", help="the binary (default: %(default)s)"
    )
    arguments = parser.parse_args()
    templates = sorted(arguments.folder.rglob("*.jinja"))
    if not templates:
        parser.error(f"there is no *.jinja file under {arguments.folder}")

    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    cases = [
        (messages, tokens | variables)
        for messages, variables in itertools.product(CHATS, VARIABLES)
    ]
    failed = False
    for template in templates:
        differences = [
            found for case in cases if (found := difference(arguments.sluice, template, *case))
        ]
        print(
            f"{len(cases) - len(differences)}/{len(cases)} {template}", *differences[:1], sep="\n"
        )
        failed |= bool(differences)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
