"""The official `anthropic` client."""

import json

import anthropic
import jsonschema
from support import ARGUMENTS, GATE, KEY, QUESTION, SCHEMA, Served

from scripts.reciting import ANSWER, THINKING

TOOLS = [{"name": "level", "input_schema": SCHEMA}]


class Messages(Served):
    def setUp(self):
        client = anthropic.Anthropic(base_url=self.host, api_key=KEY, max_retries=0)
        self.anthropic = self.enterContext(client)

    def both_ways(self, messages=QUESTION, **settings):
        settings = {"model": "any", "max_tokens": 200, "messages": messages} | settings
        with self.anthropic.messages.stream(**settings) as stream:
            return stream.get_final_message(), self.anthropic.messages.create(**settings)

    def test_a_tool_round_trip_with_thinking(self):
        for message in self.both_ways(tools=TOOLS, system="Be brief."):
            text, call = message.content
            self.assertEqual((text.text, call.name, call.input), ("Wait.", "level", ARGUMENTS))
            self.assertEqual(message.stop_reason, "tool_use")
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "3"}
            turns = [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": [result]},
            ]
            for final in self.both_ways([*QUESTION, *turns], tools=TOOLS):
                thinking, text = final.content
                self.assertEqual((thinking.thinking, text.text), (THINKING, ANSWER))
                self.assertEqual(final.stop_reason, "end_turn")

    def test_a_schema_and_a_named_tool(self):
        plain = {"thinking": {"type": "disabled"}}
        output = {"format": {"type": "json_schema", "schema": GATE}}
        for message in self.both_ways(output_config=output, **plain):
            jsonschema.validate(json.loads(message.content[0].text), GATE)
        tools = [*TOOLS, {"name": "gate", "input_schema": GATE}]
        choice = {"type": "tool", "name": "gate"}
        for message in self.both_ways(tools=tools, tool_choice=choice, **plain):
            [call] = message.content
            jsonschema.validate(call.input, GATE)

    def test_counted_tokens_are_those_used_and_a_stop_sequence_is_named(self):
        counted = self.anthropic.messages.count_tokens(model="any", messages=QUESTION)
        for message in self.both_ways(stop_sequences=["metres"]):
            usage = message.usage
            self.assertEqual(
                usage.input_tokens + usage.cache_read_input_tokens, counted.input_tokens
            )
            self.assertEqual(
                (message.stop_reason, message.stop_sequence), ("stop_sequence", "metres")
            )

    def test_errors_have_their_classes(self):
        with self.assertRaises(anthropic.AuthenticationError) as caught:
            self.anthropic.with_options(api_key="wrong").messages.count_tokens(
                model="any", messages=QUESTION
            )
        self.assertEqual(caught.exception.body["error"]["type"], "authentication_error")
        with self.assertRaisesRegex(anthropic.BadRequestError, "input_schema"):
            self.both_ways(tools=[{"type": "web_search_20250305", "name": "web_search"}])

    def test_the_tool_runner_goes_on_without_a_thread(self):
        @anthropic.beta_tool
        def level(lock: str, days: int) -> str:
            """The water's level."""
            return f"{lock} {days}"

        client = anthropic.Anthropic(base_url=self.host, api_key=KEY, max_retries=0)
        self.addCleanup(client.close)
        runner = client.beta.messages.tool_runner(
            model="any", max_tokens=99, messages=QUESTION, tools=[level]
        )
        self.assertEqual(runner.until_done().content[-1].text, "It is 3 metres.")
