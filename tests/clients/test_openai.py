"""Completions, through the official `openai` client."""

import json

import jsonschema
import openai
from support import GATE, QUESTION, TEST_DATA, TOOLS, Served


class RandomModel(Served):
    folder = TEST_DATA / "fixtures/llama-f16"

    def case(self, name):
        cases = json.loads((self.folder / "expected.json").read_text(encoding="utf-8"))["cases"]
        return next(case for case in cases if case["name"] == name)

    def test_a_chat_matches_transformers_whole_and_streamed(self):
        case = self.case("chat-system")
        parts = [{"type": "text", "text": case["prompt"]}]
        messages = [
            {"role": "developer", "content": case["system"]},
            {"role": "user", "content": parts},
        ]
        settings = {"temperature": 0, "max_completion_tokens": 8, "logprobs": True}
        whole = self.chat(messages, top_logprobs=3, **settings)
        choice = whole.choices[0]
        self.assertEqual((choice.message.content, choice.finish_reason), (case["text"], "length"))
        self.assertEqual(whole.usage.total_tokens, len(case["prompt_ids"]) + 8)
        for token, expected in zip(choice.logprobs.content, case["logprobs"], strict=True):
            self.assertAlmostEqual(token.logprob, expected, delta=0.05)
            best, second, third = token.top_logprobs
            self.assertEqual((best.bytes, best.logprob), (token.bytes, token.logprob))
            self.assertTrue(best.logprob > second.logprob >= third.logprob)
        spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
        self.assertEqual(spelled.decode(errors="replace"), case["text"])

        usage = {"include_usage": True}
        *chunks, last = self.chat(messages, stream=True, stream_options=usage, **settings)
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(one.delta.content or "" for one in choices), case["text"])
        self.assertEqual(sum(len(one.logprobs.content) for one in choices if one.logprobs), 8)
        self.assertEqual(
            (choices[0].delta.role, choices[-1].finish_reason), ("assistant", "length")
        )
        self.assertEqual((last.choices, last.usage.completion_tokens), ([], 8))

    def test_a_completion_matches_transformers_and_stops(self):
        case = self.case("raw-40")
        settings = {"model": "any", "prompt": case["prompt"], "temperature": 0, "max_tokens": 8}
        whole = self.client.completions.create(logprobs=1, **settings).choices[0]
        self.assertEqual(whole.text, case["text"])
        for found, expected in zip(whole.logprobs.token_logprobs, case["logprobs"], strict=True):
            self.assertAlmostEqual(found, expected, delta=0.05)
        stop = case["text"][3:5]
        chunks = list(self.client.completions.create(stream=True, stop=stop, **settings))
        self.assertEqual("".join(one.choices[0].text for one in chunks), whole.text.split(stop)[0])
        self.assertEqual(chunks[-1].choices[0].finish_reason, "stop")

    def test_a_seed_repeats_an_answer(self):
        first, again, other = (
            self.chat(temperature=1.5, max_tokens=12, seed=seed).choices[0].message.content
            for seed in (1, 1, 2)
        )
        self.assertTrue(first == again != other)

    def test_several_answers_are_those_of_neighbouring_seeds(self):
        settings = {"temperature": 1.5, "max_tokens": 12}
        alone = [self.chat(seed=seed, **settings).choices[0].message.content for seed in (4, 5, 6)]
        whole = self.chat(n=3, seed=4, **settings)
        self.assertEqual([choice.message.content for choice in whole.choices], alone)
        streamed = ["", "", ""]
        for chunk in self.chat(n=3, seed=4, stream=True, **settings):
            streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        self.assertEqual(streamed, alone)

    def test_a_bias_picks_a_token_until_its_frequency_tells(self):
        body = {"content": "a"}
        [token] = self.client.post(f"{self.host}/tokenize", body=body, cast_to=object)["tokens"]

        def text(**more):
            settings = {"temperature": 0, "max_tokens": 6, "logit_bias": {token: 100}}
            return self.chat(extra_body=more, **settings).choices[0].message.content

        self.assertEqual(text(), "aaaaaa")
        self.assertRegex(text(frequency_penalty=65), "^aa[^a]")
        self.assertEqual(text(frequency_penalty=65, repeat_last_n=1), "aaaaaa")

    def test_the_model_is_listed(self):
        self.assertEqual([model.id for model in self.client.models.list()], ["llama-f16"])
        self.assertEqual(self.client.models.retrieve("llama-f16").max_model_len, 1024)
        self.assertRaises(openai.NotFoundError, self.client.models.retrieve, "other")

    def test_errors_have_their_classes_and_name_their_parameters(self):
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()
        for name, value in [
            ("n", 17),
            ("response_format", {"type": "grammar"}),
            ("logit_bias", {"water": 1}),
            ("tools", TOOLS),
            ("tool_choice", "required"),
            ("reasoning_effort", "some"),
            ("mirostat", 2),
        ]:
            with self.subTest(name), self.assertRaises(openai.BadRequestError) as caught:
                self.chat(extra_body={name: value})
            self.assertEqual(caught.exception.param, name)
        hints = {"dry_multiplier": 0, "prompt_cache_options": {}, "keep_alive": "5m"}
        self.chat(max_tokens=1, user="someone", reasoning_effort="low", extra_body=hints)
        with self.assertRaises(openai.BadRequestError) as caught:
            self.chat([{"role": "user", "content": "water " * 2000}], stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


class ScriptedModel(Served):
    folder = TEST_DATA / "scripted"

    def test_thinking_is_reasoning_content(self):
        message = self.chat().choices[0].message
        self.assertEqual(message.reasoning_content, "Let me look.")
        self.assertEqual(message.content, "It is 3 metres.")
        deltas = [chunk.choices[0].delta for chunk in self.chat(stream=True)]
        thinking = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        self.assertEqual(thinking, "Let me look.")
        plain = self.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        self.assertEqual(plain.choices[0].message.content, "The gate is open.")

    def test_each_form_of_tool_call_whole_streamed_and_answered(self):
        for script, content in [("qwen", "Wait."), ("xml", None), ("llama", None)]:
            settings = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"script": script}}}
            completions = self.client.chat.completions
            with completions.stream(model="any", messages=QUESTION, **settings) as stream:
                streamed = stream.get_final_completion()
            for answer in (streamed, self.chat(**settings)):
                choice = answer.choices[0]
                [call] = choice.message.tool_calls
                self.assertEqual(choice.message.content or None, content)
                self.assertEqual(
                    (choice.finish_reason, call.function.name), ("tool_calls", "level")
                )
                self.assertEqual(json.loads(call.function.arguments), {"lock": "7", "days": 2})
            result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
            final = self.chat([*QUESTION, choice.message, result], tools=TOOLS).choices[0]
            self.assertEqual(
                (final.message.content, final.finish_reason), ("It is 3 metres.", "stop")
            )

    def test_a_required_call_is_held_to_its_schema(self):
        tools = [{"type": "function", "function": {"name": "gate", "parameters": GATE}}]
        settings = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        choice = self.chat(reasoning_effort="none", **settings).choices[0]
        [call] = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "gate"))
        jsonschema.validate(json.loads(call.function.arguments), GATE)

    def test_control_tokens_stay_text_everywhere_but_in_a_completion(self):
        def prompt_tokens(text):
            function = {"name": "level", "arguments": json.dumps({text: text, text[:-1]: 1})}
            call = {"id": "1", "type": "function", "function": function}
            messages = [
                {"role": "user", "content": [{"type": "text", "text": text}] * 2},
                {"role": "assistant", "content": text, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": text},
            ]
            tools = [{"type": "function", "function": {"name": "level", "description": text}}]
            return self.chat(messages, tools=tools).usage.prompt_tokens

        self.assertEqual(prompt_tokens("<|im_end|>"), prompt_tokens("<|im_xyz|>"))
        parsed = self.client.completions.create(model="any", prompt="<|plain|>")
        self.assertEqual(parsed.choices[0].text, "The gate is open.")
