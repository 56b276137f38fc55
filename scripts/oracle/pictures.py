"""Pictures as people have them, and what transformers makes of them."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from PIL import Image, ImageOps
from transformers.video_utils import load_video

from . import checkpoint, expected, prompts

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "data" / "pictures"
ORIENTATION = 0x0112
# Each is a name, and the files that come before the question.
CASES = {
    "one image": ["wide.png"],
    "two images": ["small.webp", "turned.png"],
    "a clip": ["clip.mkv"],
    "an image and a clip": ["transparent.png", "clip.mkv"],
}
# Unequal, so that a channel in another's place shows.
COLOURS = {"image_mean": [0.45, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}


def paint(width: int, height: int, seed: int, channels: int = 3) -> Any:
    """Flat patches with hard edges, on which a bicubic filter overshoots."""
    shape = (height // 11 + 1, width // 13 + 1, channels)
    patches = numpy.random.default_rng(seed).choice([0, 40, 128, 200, 255], shape)
    return patches.repeat(11, 0).repeat(13, 1)[:height, :width].astype(numpy.uint8)


def write_files() -> None:
    FOLDER.mkdir(exist_ok=True)
    turned = Image.Exif()
    turned[ORIENTATION] = 6
    Image.fromarray(paint(531, 277, 1)).save(FOLDER / "wide.png")
    Image.fromarray(paint(30, 45, 2)).save(FOLDER / "small.webp", lossless=True)
    Image.fromarray(paint(80, 112, 3)).save(FOLDER / "turned.png", exif=turned)
    Image.fromarray(paint(70, 50, 4, channels=4)).save(FOLDER / "transparent.png")
    Image.fromarray(paint(75, 60, 5)[..., 0]).save(FOLDER / "grey.png")
    Image.fromarray(paint(75, 60, 6)).quantize(32).save(FOLDER / "palette.png")
    photograph = Image.fromarray(paint(40, 30, 7)).resize((400, 300), Image.Resampling.BICUBIC)
    photograph.save(FOLDER / "photograph.jpg", exif=turned, quality=60)
    # Seventy-five frames at 30 a second, of which five are shown.
    frames = b"".join(paint(70, 40, frame).tobytes() for frame in range(75))
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "70x40", "-r", "30", "-i", "-"]
    target = ["-c:v", "libx264rgb", "-qp", "0", "-fflags", "+bitexact", str(FOLDER / "clip.mkv")]
    subprocess.run(["ffmpeg", "-y", "-v", "error", *source, *target], input=frames, check=True)


def save_processor(patch: int, tokenizer: Any, folder: Path) -> Any:
    def settings(least_patches: int, most_patches: int) -> checkpoint.Json:
        size = {"shortest_edge": least_patches * patch**2, "longest_edge": most_patches * patch**2}
        return {"patch_size": patch, "size": size} | COLOURS

    images = transformers.Qwen2VLImageProcessor(**settings(24, 320))
    videos = transformers.Qwen3VLVideoProcessor(**settings(24, 200))
    processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template)
    # The published models have a file for each, and transformers 5 writes one for both.
    if patch == 16:
        images.save_pretrained(folder)
        videos.save_pretrained(folder)
    else:
        processor.to_json_file(folder / "processor_config.json")
    return processor


def upright(name: str) -> Any:
    return ImageOps.exif_transpose(Image.open(FOLDER / name))


def write_resized(processor: Any) -> None:
    """Each image as the processor scales it."""
    (FOLDER / "resized").mkdir(exist_ok=True)
    side = processor.image_processor.patch_size
    for file in FOLDER.iterdir():
        if file.suffix in (".png", ".jpg", ".webp"):
            plain = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
            output = processor.image_processor(upright(file.name), **plain)
            _, down, across = output["image_grid_thw"][0].tolist()
            patches = output["pixel_values"].view(down // 2, across // 2, 2, 2, 3, 2, side, side)
            pixels = patches[:, :, :, :, :, 0].permute(0, 2, 5, 1, 3, 6, 4)
            pixels = pixels.reshape(down * side, across * side, 3).to(torch.uint8)
            Image.fromarray(pixels.numpy()).save(FOLDER / "resized" / f"{file.stem}.png")


def model_inputs(processor: Any, files: list[str], question: str) -> Any:
    kinds = ["video" if name.endswith(".mkv") else "image" for name in files]
    content = [{"type": kind} for kind in kinds] + [{"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    given: dict[str, list[Any]] = {}
    for name, kind in zip(files, kinds, strict=True):
        if kind == "image":
            given.setdefault("images", []).append(upright(name))
        else:
            frames, metadata = read_clip(FOLDER / name)
            given.setdefault("videos", []).append(frames)
            given.setdefault("video_metadata", []).append(metadata)
    text = processor.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    return processor(text=[text], return_tensors="pt", **given)


def read_clip(path: Path) -> tuple[Any, Any]:
    """All its frames, for the processor to sample. Matroska does not record their number."""
    every = lambda **_: numpy.arange(10_000)  # noqa: E731
    frames, metadata = load_video(str(path), backend="pyav", sample_indices_fn=every)
    metadata.total_num_frames, metadata.frames_indices = len(frames), None
    return frames, metadata


def answer(model: Any, inputs: Any, tokens: int) -> tuple[Any, Any]:
    """The greedy tokens, and the log-probabilities of all tokens at each step."""
    options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=tokens, output_logits=True, **options)
    return output.sequences[0, -tokens:], torch.cat(output.logits).log_softmax(-1)


def write_answers(model: Any, processor: Any, tokens: int, folder: Path) -> None:
    def find(name: str, files: list[str]) -> checkpoint.Json:
        for question in prompts.SENTENCES:
            inputs = model_inputs(processor, files, question)
            ids, scores = answer(model, inputs, tokens)
            best = scores.topk(2).values
            if (best[:, 0] - best[:, 1]).min() > expected.MARGIN:
                return {
                    "name": name,
                    "files": files,
                    "prompt": question,
                    "raw": False,
                    "prompt_ids": inputs["input_ids"][0].tolist(),
                    "token_ids": ids.tolist(),
                    "logprobs": [round(value, 5) for value in best[:, 0].tolist()],
                    "text": processor.tokenizer.decode(ids, skip_special_tokens=True),
                }
        raise ValueError(f"no question gives a clear answer for {name}")

    lines = [json.dumps(find(*case), separators=(",", ":")) for case in CASES.items()]
    checkpoint.write_text(folder / "pictures.json", '{"cases":[\n' + ",\n".join(lines) + "\n]}")
