"""A copy of the scripted test model that calls one tool, and answers once it has the result."""

import json
import shutil
from pathlib import Path

SCRIPTED = Path(__file__).resolve().parents[1] / "tests/data/scripted"
THINKING = "Let me look."
ANSWER = "It is 3 metres."
ENDING = """
{%- set is_answered = messages | selectattr('role', 'equalto', 'tool') | list -%}
{%- set script = script or ('qwen' if tools and not is_answered else none) -%}
"""


def write(folder: Path, tool: str, arguments: dict[str, object]) -> Path:
    shutil.copytree(SCRIPTED, folder, dirs_exist_ok=True)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    for token in tokenizer["added_tokens"]:
        if token["content"].startswith("_call>"):
            token["content"] = token["content"].replace("level", tool)
        elif token["content"].startswith('{"lock"'):
            token["content"] = json.dumps(arguments) + "}\n</tool_call>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")

    template = folder / "chat_template.jinja"
    template.write_text(ENDING + template.read_text(encoding="utf-8"), encoding="utf-8")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["max_position_embeddings"] = 1 << 18
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
