"""The Responses API, through the official `openai` client."""

import json

import jsonschema
import openai
from support import ARGUMENTS, GATE, QUESTION, SCHEMA, Served

from scripts.reciting import ANSWER, THINKING

TOOLS = [{"type": "function", "name": "level", "parameters": SCHEMA, "strict": False}]


class Responses(Served):
    def both_ways(self, **settings):
        with self.client.responses.stream(model="any", **settings) as stream:
            numbers = [event.sequence_number for event in stream]
            self.assertEqual(numbers, list(range(len(numbers))))
            return stream.get_final_response(), self.client.responses.create(
                model="any", **settings
            )

    def test_a_tool_round_trip_with_thinking(self):
        for response in self.both_ways(input=QUESTION, tools=TOOLS, instructions="Be brief."):
            call = response.output[-1]
            self.assertEqual((call.name, json.loads(call.arguments)), ("level", ARGUMENTS))
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
            for final in self.both_ways(input=[*QUESTION, *response.output, result], tools=TOOLS):
                self.assertEqual((final.output_text, final.status), (ANSWER, "completed"))
                self.assertEqual(final.output[0].content[0].text, THINKING)

    def test_a_schema_and_a_limit(self):
        text = {"format": {"type": "json_schema", "name": "gate", "schema": GATE}}
        for response in self.both_ways(input="Which?", text=text, reasoning={"effort": "none"}):
            jsonschema.validate(json.loads(response.output_text), GATE)
        cut = self.client.responses.create(model="any", input="Hi", max_output_tokens=1)
        self.assertEqual(cut.incomplete_details.reason, "max_output_tokens")

    def test_stored_state_is_refused_by_name(self):
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.responses.create(model="any", input="Hi", previous_response_id="resp_1")
        self.assertEqual(caught.exception.param, "previous_response_id")
