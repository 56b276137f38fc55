"""LangChain's three methods of structured output."""

from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from support import KEY, Served


class Gate(BaseModel):
    gate: Literal["upper", "lower"]
    is_open: bool


class LangChain(Served):
    def model(self, **settings):
        return ChatOpenAI(
            model="any",
            base_url=self.url,
            api_key=KEY,
            reasoning_effort="none",
            max_tokens=99,
            **settings,
        )

    def test_a_schema_and_a_forced_call_give_the_object(self):
        for method in ("json_schema", "function_calling"):
            with self.subTest(method):
                model = self.model().with_structured_output(Gate, method=method)
                self.assertIsInstance(model.invoke("Which gate?"), Gate)

    def test_json_mode_gives_an_object(self):
        # This mode shows no schema, so the scripted model must be told to close the object.
        tokens = self.client.post(f"{self.host}/tokenize", body={"content": "}"}, cast_to=object)
        model = self.model(logit_bias={tokens["tokens"][0]: 100})
        self.assertEqual(model.with_structured_output(method="json_mode").invoke("Which?"), {})
