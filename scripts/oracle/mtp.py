"""A tiny Qwen3.5 trained together with its multi-token prediction (MTP) head.

Drafts are verified, so a wrongly wired head shows only as poor acceptance, and random weights
have none to lose. transformers drops `mtp.*`, so the head is assembled here from its layers.

`mtp.json` holds the head's logits for two draft steps, and for the first again with the NF4 head
in `tests/data/mtp/nf4`. Training repeats exactly on one machine; another CPU may round differently.
"""

import copy
import itertools
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from . import catalog, checkpoint, checks, expected, fixtures, quantize, reference, vocabulary
from .checkpoint import Json, Tensors
from .prompts import Prompt
from .spec import Fixture

NAME = "qwen3_5-mtp"
PREFIX = "mtp."
FIXTURE = Fixture(
    "Qwen3_5ForCausalLM",
    catalog.shape(64, 96, 4, 2, **catalog.hybrid("DAD", (2, 16), (4, 16)), mtp_num_hidden_layers=1),
)
MAX_BYTES = 600_000
SEED = 0

STEPS = 500
BATCH = (4, 128)
LEARNING_RATE = 6e-3
# The weight in the loss of each draft step.
DEPTH_WEIGHTS = (1.0, 0.5, 0.25)

PROMPT_TOKENS = 40
ACCEPTANCE_TOKENS = 48
MIN_ACCEPTANCE = 0.7
MAX_LOOK_UP_RATE = 0.35
# In logits.
MIN_MISTAKE_EFFECT = 0.25

# A sentence takes one phrase from each line.
SLOTS = [
    line.split(",")
    for line in (
        "Ada,Boris,Clara,Dmitri,Edith,Felix,Greta,Hugo,Ingrid,Jonas,Kenji",
        "lifts,paints,mends,counts,hides,buys,weighs,drops,finds,rolls,oils",
        "two green,a heavy,some wet,nine old,my broken,six tiny,our black,four dusty,"
        "her round,eight long,ten sharp",
        "barrels,ladder,ropes,maps,clock,jugs,kettle,sacks,table,planks,nails",
        "at dawn.,by the mill.,in June.,for fun.,on Friday.,with care.,near home.,"
        "under cover.,after lunch.,every week.,upstairs.",
    )
]
LOYALTY = 0.7


def story(rng: random.Random, sentences: int) -> str:
    """Each phrase mostly follows from the one before, and each sentence moves on by one column.

    The likeliest text therefore uses every phrase before it repeats one, which starves look-up.
    """
    columns = len(SLOTS[0])
    column = rng.randrange(columns)
    phrases = []
    for _ in range(sentences):
        for slot in SLOTS:
            if rng.random() > LOYALTY:
                column = rng.randrange(columns)
            phrases.append(slot[column])
        column = (column + 1) % columns
    return " ".join(phrases)


class Head(nn.Module):
    """The modules behind `mtp.*`; the embedding and the output head are the main model's."""

    def __init__(self, main_config: Any) -> None:
        super().__init__()
        self.config = config = copy.deepcopy(main_config)
        config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
        width = config.hidden_size
        self.pre_fc_norm_embedding = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, 0)])
        self.norm = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.rotary = qwen.Qwen3_5TextRotaryEmbedding(config)

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, cache: Any = None) -> Any:
        """From token t + 1 and the hidden state at t, the state that predicts token t + 2."""
        pair = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        rows = self.fc(torch.cat(pair, dim=-1))
        start = 0 if cache is None else cache.get_seq_length()
        keys = torch.arange(start + rows.shape[1])
        positions = keys[start:]
        mask = torch.where(keys > positions[:, None], -torch.inf, 0.0)[None, None]
        angles = self.rotary(rows, positions[None])
        return self.norm(self.layers[0](rows, angles, attention_mask=mask, cache=cache))


def build_head(config: Any, weights: Tensors) -> Any:
    head = Head(config)
    head.load_state_dict({name.removeprefix(PREFIX): value for name, value in weights.items()})
    return head.eval()


def random_head(config: Any, generator: torch.Generator) -> Any:
    head = Head(config)
    for parameter in head.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            # Far from zero and from one another, so that no norm can stand in for another.
            parameter.copy_(noise.sign() * (0.2 + 0.2 * noise.abs()).clamp(max=0.7))
        else:
            parameter.copy_(noise / parameter.shape[1] ** 0.5)
    return head


def loss_of(model: Any, head: Any, ids: torch.Tensor) -> Any:
    def loss(states: torch.Tensor, targets: torch.Tensor) -> Any:
        return nn.functional.cross_entropy(model.lm_head(states).flatten(0, 1), targets.flatten())

    embedded = model.model.embed_tokens(ids[:, :-1])
    hidden = model.model(inputs_embeds=embedded, use_cache=False).last_hidden_state
    total = loss(hidden, ids[:, 1:])
    # A deeper step attends to rows of its own depth: cheaper than drafting, and close enough.
    for depth, weight in enumerate(DEPTH_WEIGHTS, start=1):
        hidden = head(embedded[:, depth:], hidden[:, :-1])
        total = total + weight * loss(hidden, ids[:, depth + 1 :])
    return total


def train(model: Any, head: Any, tokenizer: Any) -> None:
    rows, length = BATCH
    rng = random.Random(SEED)
    matrices = []
    for parameter in itertools.chain(model.parameters(), head.parameters()):
        # Norms and decays keep the uneven values that make mistakes show.
        parameter.requires_grad_(parameter.ndim > 1)
        if parameter.requires_grad:
            matrices.append(parameter)
    optimizer = torch.optim.AdamW(matrices, LEARNING_RATE, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / STEPS)
    )
    with torch.enable_grad():
        for _ in range(STEPS):
            stories = tokenizer([story(rng, 8) for _ in range(rows)]).input_ids
            optimizer.zero_grad()
            loss_of(model, head, torch.tensor([ids[: length + 1] for ids in stories])).backward()
            nn.utils.clip_grad_norm_(matrices, 1.0)
            optimizer.step()
            schedule.step()


def save(model: Any, head: Any, folder: Path) -> Tensors:
    """Writes the checkpoint, with the head alone in the last shard, and returns that shard."""
    model.bfloat16().save_pretrained(folder)
    shards = [checkpoint.read_tensors(folder), dict(head.bfloat16().state_dict(prefix=PREFIX))]
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        checkpoint.write_tensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
    size = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
    (folder / checkpoint.WEIGHTS).unlink()
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    checkpoint.write_json(folder / checkpoint.INDEX, index)
    return shards[-1]


def save_nf4(stored: Tensors, config: Json, folder: Path) -> None:
    folder.mkdir()
    linears = [name for name, tensor in stored.items() if tensor.ndim == 2]
    tensors = quantize.quantize_tensors(stored, linears, quantize.NF4_DOUBLE)
    checkpoint.write_tensors(folder / checkpoint.WEIGHTS, tensors)
    settings = quantize.NF4_DOUBLE.config(FIXTURE.dtype).to_dict()
    checkpoint.write_json(folder / "config.json", config | {"quantization_config": settings})


def hidden_states(model: Any, ids: list[int], cache: Any = None) -> Any:
    """The main model's states after its final norm."""
    output = model.model(torch.tensor([ids]), cache=cache, use_cache=cache is not None)
    return output.last_hidden_state


def draft(model: Any, head: Any, hidden: torch.Tensor, following: list[int], cache: Any) -> Any:
    """The logits of two draft steps; `following` holds the token after each hidden state."""
    steps = []
    for _ in range(2):
        embedded = model.model.embed_tokens(torch.tensor([following]))
        hidden = head(embedded, hidden, cache)[:, -1:]
        steps.append(model.lm_head(hidden)[0, 0])
        following = [int(steps[-1].argmax())]
    return torch.stack(steps)


def clear_cases(model: Any, tokenizer: Any, length: int, tokens: int) -> Iterator[expected.Case]:
    """Prompts of `length` tokens from the grammar whose answers pass the usual margins."""
    rng = random.Random(f"{SEED} {length}")
    for _ in range(50):
        prompt = Prompt(tokenizer.decode(tokenizer(story(rng, 8)).input_ids[:length]), raw=True)
        ids = prompt.ids(tokenizer)
        answer = reference.greedy(model, ids, tokens, expected.MARGIN)
        if answer is None:
            continue
        text = tokenizer.decode(answer.token_ids)
        case = expected.Case(f"grammar-{len(ids)}", prompt, ids, answer, text)
        if is_usable(model, tokenizer, case):
            yield case
    raise ValueError(f"too few prompts of {length} tokens have a clear answer")


def is_usable(model: Any, tokenizer: Any, case: expected.Case) -> bool:
    ends = tokenizer.convert_tokens_to_ids([vocabulary.END_OF_TURN, vocabulary.END_OF_TEXT])
    return (
        set(ends).isdisjoint(case.answer.token_ids)
        and checks.rounding_effect(model, case) <= checks.MAX_ROUNDING_EFFECT
    )


def look_up(ids: list[int]) -> int | None:
    """What last followed the longest ending of `ids`, of up to four tokens, seen before."""
    for size in range(4, 0, -1):
        for end in range(len(ids) - 1, size - 1, -1):
            if ids[end - size : end] == ids[-size:]:
                return ids[end]
    return None


def acceptance(model: Any, head: Any, cases: list[expected.Case]) -> tuple[float, float]:
    """The shares of greedy tokens that the head and n-gram look-up predict.

    An answer's first token comes from the prompt's own pass, so it is not counted.
    """
    by_head = by_look_up = total = 0
    for case in cases:
        ids = case.prompt_ids + case.answer.token_ids
        embedded = model.model.embed_tokens(torch.tensor([ids[1:]]))
        guesses = model.lm_head(head(embedded, hidden_states(model, ids[:-1])))[0].argmax(-1)
        for position in range(len(case.prompt_ids) + 1, len(ids)):
            by_head += int(guesses[position - 2]) == ids[position]
            by_look_up += look_up(ids[:position]) == ids[position]
            total += 1
    return by_head / total, by_look_up / total


def wrong_heads(config: Any, weights: Tensors) -> Iterator[tuple[str, Any]]:
    fc = f"{PREFIX}fc.weight"
    first, second = (f"{PREFIX}pre_fc_norm_{part}.weight" for part in ("embedding", "hidden"))
    changes = {
        "concatenation order": {fc: weights[fc].roll(config.hidden_size, 1)},
        "order of the input norms": {first: weights[second], second: weights[first]},
    }
    for name, tensor in weights.items():
        if tensor.ndim == 1:
            changes[f"{name} without its 1 +"] = {name: tensor - 1}
            changes[f"{name} ignored"] = {name: torch.zeros_like(tensor)}
    for mistake, changed in changes.items():
        yield mistake, build_head(config, weights | changed)


def mistake_effects(model: Any, weights: Tensors, case: expected.Case) -> dict[str, float]:
    """How far each way of miswiring the head moves a logit of the first step, or the second."""
    ids = case.prompt_ids
    following = ids[1:] + case.answer.token_ids[:1]
    head, hidden = build_head(model.config, weights), hidden_states(model, ids)

    def run(head: Any, hidden: torch.Tensor, following: list[int]) -> Any:
        return draft(model, head, hidden, following, qwen.DynamicCache(config=head.config))

    right = run(head, hidden, following)
    unnormed = copy.deepcopy(model)
    unnormed.model.norm = nn.Identity()
    wrong = {name: run(bad, hidden, following) for name, bad in wrong_heads(model.config, weights)}
    wrong["state before the final norm"] = run(head, hidden_states(unnormed, ids), following)
    wrong["unshifted tokens"] = run(head, hidden, ids)
    wrong["empty cache"] = run(head, hidden[:, -1:], following[-1:])
    effects = {name: float((logits - right)[0].abs().max()) for name, logits in wrong.items()}

    # The head with its last norm moved into the output head passes on the state before that norm.
    early_model, early_head = copy.deepcopy(model), copy.deepcopy(head)
    early_model.lm_head = nn.Sequential(head.norm, model.lm_head)
    early_head.norm = nn.Identity()
    early = draft(early_model, early_head, hidden, following, qwen.DynamicCache(config=head.config))
    return effects | {"state before mtp.norm": float((early - right)[1].abs().max())}


def head_logits(model: Any, folder: Path, case: expected.Case, *, rounded: bool = True) -> Any:
    """Two draft steps of the head in `folder`; `rounded=False` is the engine's arithmetic."""
    head = build_head(model.config, read_head(folder, rounded=rounded))
    cache = qwen.DynamicCache if rounded else checks.HalfCache
    hidden = hidden_states(model, case.prompt_ids, cache(config=model.config))
    following = case.prompt_ids[1:] + case.answer.token_ids[:1]
    return draft(model, head, hidden, following, cache(config=head.config))


def read_head(folder: Path, *, rounded: bool = True) -> Tensors:
    weights = checkpoint.dequantize(checkpoint.read_tensors(folder), rounded=rounded)
    return {name: tensor for name, tensor in weights.items() if name.startswith(PREFIX)}


def write_answers(tokenizer: Any, folder: Path, nf4: Path) -> list[str]:
    """Writes `expected.json` and `mtp.json` from the saved weights, and returns a summary."""
    model, weights = reference.load(folder), read_head(folder)
    stories = [next(clear_cases(model, tokenizer, n, ACCEPTANCE_TOKENS)) for n in (12, 24, 36)]
    cases = expected.find_cases(
        model, tokenizer, fixtures.ANSWER_TOKENS, lambda case: is_usable(model, tokenizer, case)
    )
    main_effect, main_mistake = checks.faintest_mistake(model, cases + stories)
    expected.write(folder / "expected.json", cases + stories)

    rate, look_up_rate = acceptance(model, build_head(model.config, weights), stories)
    if rate < MIN_ACCEPTANCE or look_up_rate > MAX_LOOK_UP_RATE:
        raise ValueError(f"the head predicts {rate:.2f} of the tokens, look-up {look_up_rate:.2f}")

    for case in clear_cases(model, tokenizer, PROMPT_TOKENS, 1):
        logits = head_logits(model, folder, case)
        best, runner_up = logits[0].topk(2).values
        effects = mistake_effects(model, weights, case)
        # The second step starts from the first one's choice, which must not be a near tie.
        if best - runner_up > expected.MARGIN and min(effects.values()) >= MIN_MISTAKE_EFFECT:
            break
    nf4_logits = head_logits(model, nf4, case)[0]
    rounding = (head_logits(model, folder, case, rounded=False) - logits).abs().max()
    nf4_rounding = (head_logits(model, nf4, case, rounded=False)[0] - nf4_logits).abs().max()

    def listed(values: torch.Tensor) -> list[float]:
        return [round(value, 5) for value in values.tolist()]

    fields = {
        "prompt": case.prompt.text,
        "prompt_ids": case.prompt_ids,
        "next_token": case.answer.token_ids[0],
        "logits": listed(logits[0]),
        "second_logits": listed(logits[1]),
        "nf4_logits": listed(nf4_logits),
        "acceptance": {
            "prompts": [each.prompt.text for each in stories],
            "tokens": ACCEPTANCE_TOKENS,
            "depth1_rate": round(rate, 4),
        },
    }
    lines = [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in fields.items()]
    checkpoint.write_text(folder / "mtp.json", "{" + ",\n".join(lines) + "}")
    return [
        f"the head predicts {rate:.3f} of the greedy tokens, look-up {look_up_rate:.3f}",
        f"the main model's faintest mistake ({main_mistake}) moves it {main_effect:.2f}",
        f"rounding moves the head's logits {rounding:.4f}, and {nf4_rounding:.4f} in NF4",
        f"NF4 moves them {(nf4_logits - logits[0]).abs().max():.2f}, and each mistake:",
        *(f"{effect:7.2f} {mistake}" for mistake, effect in effects.items()),
    ]


def write(tests: Path) -> str:
    """Replaces the fixture and its NF4 head once every check has passed; returns a summary."""
    generator = torch.Generator().manual_seed(SEED)
    with tempfile.TemporaryDirectory() as scratch:
        folder, nf4 = Path(scratch) / NAME, Path(scratch) / "nf4"
        tokenizer = vocabulary.train(FIXTURE.config["vocab_size"], bos=False, vision=False)
        tokenizer = vocabulary.save(tokenizer, folder, template_in_config=False)
        model = fixtures.make_model(FIXTURE, tokenizer, generator).float()
        head = random_head(model.config, generator)
        train(model, head, tokenizer)
        stored = save(model, head, folder)
        save_nf4(stored, checkpoint.read_json(folder / "config.json"), nf4)
        summary = write_answers(tokenizer, folder, nf4)
        size = sum(file.stat().st_size for file in folder.iterdir())
        if size > MAX_BYTES:
            raise ValueError(f"{NAME} takes {size} bytes; the limit is {MAX_BYTES}")
        for source, parent in ((folder, "fixtures"), (nf4, "mtp")):
            target = tests / parent / source.name
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target, copy_function=shutil.copyfile)
    return "\n".join([f"{NAME}: {size // 1000} KB", *summary])
