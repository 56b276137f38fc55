"""A real server for each class of tests. SLUICE names the binary."""

import base64
import os
import tempfile
import unittest
from pathlib import Path

import openai

from scripts import reciting
from scripts.serving import serving

TEST_DATA = Path(__file__).parents[1] / "data"
KEY = "a key"
QUESTION = [{"role": "user", "content": "How high is the water?"}]
SCHEMA = {"type": "object", "properties": {"lock": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "level", "parameters": SCHEMA}}]
ARGUMENTS = {"lock": "7", "days": 2}
GATE = {
    "type": "object",
    "properties": {"gate": {"enum": ["upper", "lower"]}, "is_open": {"type": "boolean"}},
    "required": ["gate", "is_open"],
    "additionalProperties": False,
}

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"


def picture(name):
    return base64.b64encode((TEST_DATA / "pictures" / name).read_bytes()).decode()


class Served(unittest.TestCase):
    # By default, a model that calls `level` if it has tools, and then answers.
    folder = None

    @classmethod
    def setUpClass(cls):
        scratch = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        folder = cls.folder or reciting.write(scratch / "scripted", "level", ARGUMENTS)
        flags = ["--api-key", KEY, "--keep-alive", 5, "--device", "cpu"]
        cls.url = cls.enterClassContext(serving(os.environ["SLUICE"], folder, *flags))
        cls.host = cls.url.removesuffix("/v1")
        cls.client = openai.OpenAI(base_url=cls.url, api_key=KEY, max_retries=0)
        cls.addClassCleanup(cls.client.close)

    def chat(self, messages=QUESTION, **settings):
        return self.client.chat.completions.create(model="any", messages=messages, **settings)
