"""Random weights at a high temperature, held to schemas and judged by a validator."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
from support import GATE, TEST_DATA, Served

WORD = {"type": "string", "maxLength": 12}


def closed(**properties):
    required = list(properties)
    return GATE | {"properties": properties, "required": required}


SCHEMAS = [
    GATE,
    WORD | {"minLength": 3},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1200},
    {"type": "integer", "minimum": 0, "maximum": 500, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"enum": [None, 1.5, 'é\n"', {"a": [1]}]},
    {"const": "only"},
    {"type": ["boolean", "null"]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "array", "items": GATE, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False},
    {"anyOf": [WORD, GATE]},
    {"oneOf": [closed(kind={"const": "a"}, word=WORD), closed(kind={"const": "b"})]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    closed(水=WORD, **{'quoted "key"': closed(inner=GATE)}),
    closed(needed=WORD, optional=WORD) | {"required": ["needed"]},
    {"$defs": {"gate": GATE}, **closed(one={"$ref": "#/$defs/gate"})},
    closed(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]


class Schemas(Served):
    folder = TEST_DATA / "fixtures/llama-f16"

    def held_to(self, schema, **settings):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return self.chat(response_format=form, **settings)

    def test_two_hundred_answers_are_all_valid(self):
        def answers(seed, schema):
            return self.held_to(schema, temperature=1.5, n=10, seed=100 * seed).choices

        with ThreadPoolExecutor(4) as pool:
            batches = list(pool.map(answers, range(len(SCHEMAS)), SCHEMAS))
        texts = [choice.message.content for choices in batches for choice in choices]
        for schema, choices in zip(SCHEMAS, batches, strict=True):
            for choice in choices:
                self.assertEqual(choice.finish_reason, "stop")
                answer = json.loads(choice.message.content)
                jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
        self.assertEqual(len(texts), 200)
        self.assertGreater(len(set(texts)), 100)

    def test_what_cannot_be_honoured_is_refused_with_the_reason(self):
        for schema, words in [
            ({"type": "array", "uniqueItems": True}, "uniqueItems"),
            ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
            ({"type": "string", "pattern": "(a)\\1"}, "schema"),
            ({"$ref": "#/nowhere"}, "nowhere"),
            ({"enum": ["a" * 2_000_000]}, "too costly"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(openai.BadRequestError, words):
                self.held_to(schema)
