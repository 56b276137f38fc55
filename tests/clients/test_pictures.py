"""Each API shows an image to the model as transformers does."""

import json

import anthropic
import ollama
from support import KEY, TEST_DATA, Served, picture


class Pictures(Served):
    folder = TEST_DATA / "fixtures/qwen3_5-vision"

    def test_each_api_gives_the_same_prompt_and_answer(self):
        cases = json.loads((self.folder / "pictures.json").read_text(encoding="utf-8"))["cases"]
        case = next(case for case in cases if len(case["files"]) == 1)
        data, text = picture(case["files"][0]), case["prompt"]
        url = f"data:image/png;base64,{data}"
        options = {"temperature": 0, "num_predict": 8}

        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        chat = self.chat([{"role": "user", "content": parts}], temperature=0, max_tokens=8)
        self.assertEqual(chat.usage.prompt_tokens, len(case["prompt_ids"]))
        expected = chat.choices[0].message.content
        self.assertEqual(expected.strip(), case["text"].strip())

        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}]
        response = self.client.responses.create(
            model="any",
            input=[{"role": "user", "content": parts}],
            temperature=0,
            max_output_tokens=8,
        )
        self.assertEqual(response.output_text, expected)

        source = {"type": "base64", "media_type": "image/png", "data": data}
        parts = [{"type": "image", "source": source}, {"type": "text", "text": text}]
        with anthropic.Anthropic(base_url=self.host, api_key=KEY) as client:
            message = client.messages.create(
                model="any",
                messages=[{"role": "user", "content": parts}],
                max_tokens=8,
                extra_body={"temperature": 0},
            )
        self.assertEqual(message.content[0].text, expected)

        with ollama.Client(self.host, headers={"authorization": f"Bearer {KEY}"}) as client:
            answer = client.generate("any", text, images=[data], options=options)
        self.assertEqual(answer.response, expected)
