"""Has a real coding agent run one command, on the word of a scripted model that Sluice serves.

npm install --prefix DIR @openai/codex @anthropic-ai/claude-code
python -m scripts.check_agent codex DIR/node_modules/.bin/codex
python -m scripts.check_agent claude DIR/node_modules/.bin/claude
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from . import reciting
from .serving import serving

COMMAND = "echo high > level.txt"
CALLS: dict[str, tuple[str, dict[str, object]]] = {
    "codex": ("exec_command", {"cmd": COMMAND}),
    "claude": ("Bash", {"command": COMMAND}),
}
QUESTION = "How high is the water?"


def invocation(agent: str, url: str) -> tuple[list[str], dict[str, str]]:
    """The agent's arguments and variables."""
    if agent == "claude":
        variables = {
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
            "ANTHROPIC_AUTH_TOKEN": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        return ["--model", "scripted", "--allowedTools", "Bash", "-p", QUESTION], variables
    settings = [
        "model_provider=sluice",
        f'model_providers.sluice={{name="Sluice", base_url="{url}"}}',
        "analytics.enabled=false",
        "check_for_update_on_startup=false",
    ]
    flags = ["--skip-git-repo-check", "--sandbox", "workspace-write", "--model", "scripted"]
    return ["exec", *flags, *(f"--config={setting}" for setting in settings), QUESTION], {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=CALLS)
    parser.add_argument("program", type=Path)
    parser.add_argument("--sluice", default="target/release/sluice", help="the binary")
    args = parser.parse_args()
    log: list[str] = []
    with tempfile.TemporaryDirectory() as name:
        home, work = Path(name, "home"), Path(name, "work")
        home.mkdir()
        work.mkdir()
        model = reciting.write(Path(name, "model"), *CALLS[args.agent])
        with serving(args.sluice, model, "--device", "cpu", log=log) as url:
            arguments, variables = invocation(args.agent, url)
            # Whatever else the agent wants to reach ends at this server, which refuses it.
            proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], url.removesuffix("/v1"))
            bare = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_PROXY": "127.0.0.1"}
            run = subprocess.run(
                [args.program.absolute(), *arguments],
                cwd=work,
                env=bare | proxies | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
        print("".join(log), end="")
        if not (work / "level.txt").is_file() or reciting.ANSWER not in run.stdout:
            raise SystemExit(f"{args.agent} did not finish the task:\n{run.stdout}{run.stderr}")
    print(f"{args.agent} ran the command, and answered: {run.stdout.strip()}")


if __name__ == "__main__":
    main()
