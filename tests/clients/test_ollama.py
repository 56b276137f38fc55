"""The official `ollama` client."""

import json

import jsonschema
import ollama
from support import ARGUMENTS, GATE, KEY, QUESTION, TOOLS, Served

from scripts.reciting import ANSWER, THINKING


class Ollama(Served):
    def setUp(self):
        client = ollama.Client(self.host, headers={"authorization": f"Bearer {KEY}"})
        self.ollama = self.enterContext(client)

    def test_a_tool_round_trip_with_thinking(self):
        message = self.ollama.chat("any", QUESTION, tools=TOOLS, keep_alive="5m").message
        [call] = message.tool_calls
        self.assertEqual((call.function.name, call.function.arguments), ("level", ARGUMENTS))
        chunks = self.ollama.chat("any", QUESTION, tools=TOOLS, stream=True)
        self.assertEqual(
            [one for chunk in chunks for one in chunk.message.tool_calls or []], [call]
        )
        messages = [*QUESTION, message, {"role": "tool", "tool_name": "level", "content": "3"}]
        chunks = list(self.ollama.chat("any", messages, tools=TOOLS, stream=True))
        self.assertEqual("".join(chunk.message.thinking or "" for chunk in chunks), THINKING)
        self.assertEqual("".join(chunk.message.content for chunk in chunks), ANSWER)
        self.assertEqual((chunks[-1].done_reason, chunks[-1].eval_count), ("stop", 4))

    def test_generate_with_and_without_the_template(self):
        self.assertEqual(self.ollama.generate("any", "Hi").response, ANSWER)
        options = {"num_predict": 1, "num_ctx": 4096}
        raw = self.ollama.generate("any", "<|plain|>", raw=True, options=options)
        self.assertEqual((raw.response, raw.done_reason), ("The gate", "length"))
        held = self.ollama.generate("any", "Which?", format=GATE, think=False)
        jsonschema.validate(json.loads(held.response), GATE)
        self.assertEqual(self.ollama.generate("any").done_reason, "load")

    def test_the_model_is_listed_and_shown(self):
        for listing in (self.ollama.list(), self.ollama.ps()):
            self.assertEqual([model.model for model in listing.models], ["scripted"])
        shown = self.ollama.show("scripted")
        self.assertEqual(shown.details.family, "llama")
        self.assertIn("tools", shown.capabilities)

    def test_an_option_that_would_change_the_answer_is_refused(self):
        with self.assertRaisesRegex(ollama.ResponseError, "mirostat") as caught:
            self.ollama.chat("any", QUESTION, options={"mirostat": 2})
        self.assertEqual(caught.exception.status_code, 400)
