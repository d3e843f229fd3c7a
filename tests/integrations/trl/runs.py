"""Rows with images and videos in each of their spellings, the real trainers on them, and each sample run alone."""

import contextlib
import copy
import functools

import datasets
import pytest
import torch
import trl

from rope_patch._models import FAMILIES
from rope_patch.testing import tiny_image, tiny_processor
from rope_patch.testing._processors import IMAGE, VIDEO, VISION_END, VISION_START
from tests.forward.vision.reference import Sample, logits_alone, model_of
from tests.forward.vision.training import QUIET, sum_of_ids
from tests.support.models import trust_observers
from tests.support.stack import DEVICE

# For each row, the height and width in tokens of its images, and of its videos. The first has none, so that a
# trainer cannot tell by it.
ONE_EACH = [([], []), ([(2, 3)], []), ([], [(2, 1)]), ([(1, 2)], [(1, 1)])]
SEVERAL = [([], []), ([(2, 3), (1, 2)], []), ([], [(2, 1), (1, 2)]), ([(3, 1)], [(1, 1)])]
LETTERS = "ABCDEFGH"
# With marks around what the assistant says. As in Qwen's own, a part with an "image" key is drawn as an image.
TEMPLATE = """
{%- macro draw(content) -%}
    {%- if content is string -%}{{- content -}}{%- else -%}{%- for part in content -%}
        {%- if part.type == 'image' or 'image' in part -%}<|vision_start|><|image_pad|><|vision_end|>
        {%- elif part.type == 'video' or 'video' in part -%}<|vision_start|><|video_pad|><|vision_end|>
        {%- else -%}{{- part.text -}}{%- endif -%}
    {%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ '\\n' -}}
    {%- if message.role == 'assistant' -%}
        {%- generation -%}{{- draw(message.content) ~ '<|im_end|>\\n' -}}{%- endgeneration -%}
    {%- else -%}{{- draw(message.content) ~ '<|im_end|>\\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


def say(role, *parts):
    return [
        {"role": role, "content": [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]}
    ]


class Rows:
    """Row i asks a question of its own letter, by which it is known again among a trainer's tensors."""

    def __init__(self, family, layout, shapes=None):
        self.family, self.layout = family, layout
        self.processor = tiny_processor(family, "left" if layout == "lists" else "right")
        self.processor.chat_template = TEMPLATE
        shapes = shapes or (ONE_EACH if layout == "single" else SEVERAL)
        self.images = [[tiny_image(family, *size, row) for size in own] for row, (own, _) in enumerate(shapes)]
        self.videos = [
            [[tiny_image(family, *size, 10 * row + frame) for frame in range(4)] for size in own]
            for row, (_, own) in enumerate(shapes)
        ]

    def row(self, index, form):
        images, videos, words = self.images[index], self.videos[index], LETTERS[index] * (2 + 3 * index)
        answers = [f"x{index}" * (1 + index), "y"]
        if self.layout == "messages":
            shown = [
                {"type": kind, kind: source} for kind, own in (("image", images), ("video", videos)) for source in own
            ]
            question, columns = say("user", *shown, words), {}
            good, bad = (say("assistant", answer) for answer in answers)
        else:
            question = [{"role": "user", "content": words}]
            good, bad = ([{"role": "assistant", "content": answer}] for answer in answers)
            columns = {"images": images, "videos": videos}
            if self.layout == "single":
                columns = {key[:-1]: own[0] if own else None for key, own in columns.items()}
        return (
            columns
            | {
                "prompt": {"prompt": question},
                "messages": {"messages": question + good},
                "completion": {"prompt": question, "completion": good},
                "pair": {"prompt": question, "chosen": good, "rejected": bad},
                "label": {"prompt": question, "completion": good, "label": bool(index % 2)},
            }[form]
        )

    def dataset(self, form):
        return datasets.Dataset.from_list([self.row(index, form) for index in range(len(self.images))])

    def index_of(self, ids):
        letters = self.processor.tokenizer.convert_tokens_to_ids(list(LETTERS))
        return letters.index(next(token for token in ids if token in letters))

    def logits_alone(self, model, ids):
        """From the unpatched processor and forward, with positions from a plain loop. Call it with the plugin off."""
        index = self.index_of(ids)
        images, videos = self.images[index], self.videos[index]
        parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * len(videos)
        question = say("user", *parts, LETTERS[index] * (2 + 3 * index))
        text = self.processor.apply_chat_template(question, add_generation_prompt=True)
        media = dict(self.processor(text=[text], images=images or None, videos=videos or None, return_tensors="pt"))
        prompt = media["input_ids"][0].tolist()
        assert ids[: len(prompt)] == prompt
        media = {key: torch.as_tensor(media[key]).to(DEVICE) for key in media if "pixel" in key or "grid" in key}
        with torch.no_grad():
            return logits_alone(model, self._sample(prompt, media).tokens(*ids[len(prompt) :]), media)

    def _sample(self, prompt, media):
        pictures, clips = (media[key].tolist() if key in media else [] for key in ("image_grid_thw", "video_grid_thw"))
        if FAMILIES[self.family].media.video_time == "timestamps":
            clips = [(1, height, width) for frames, height, width in clips for _ in range(frames)]
        sample, seconds = Sample(self.family), media.get("second_per_grid_ts", torch.ones(len(clips))).tolist()
        while len(sample.ids) < len(prompt):
            token = prompt[len(sample.ids)]
            if token == IMAGE:
                sample.image(*(side // 2 for side in pictures.pop(0)[1:]), markers=False)
            elif token == VIDEO:
                frames, height, width = clips.pop(0)
                sample.video(frames, height // 2, width // 2, seconds.pop(0), markers=False)
            else:
                sample.tokens(token)
        return sample


@functools.cache
def unpatched_model(family):
    return model_of(family)


FORMS = {"SFT": "completion", "GRPO": "prompt", "RLOO": "prompt", "DPO": "pair", "KTO": "label"}
FOND_OF_PLACEHOLDERS = {
    "suppress_tokens": None,
    "sequence_bias": [[[token], 4.0] for token in (IMAGE, VIDEO, VISION_START, VISION_END)],
}
ONLINE = {
    "num_generations": 2, "max_completion_length": 3, "steps_per_generation": 4, "gradient_accumulation_steps": 2,
    "max_steps": 2, "generation_kwargs": FOND_OF_PLACEHOLDERS,
}  # fmt: skip


def trainer_for(name, model, processor, dataset, folder, arguments=None, **options):
    """One that makes one pass over four rows, and leaves the weights as they are."""
    defaults = {**QUIET, "per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0.0}
    defaults.update(gradient_checkpointing=False, optim="sgd")
    arguments = {"model": model, "processing_class": processor, "train_dataset": dataset, **(arguments or {})}
    if name in ("GRPO", "RLOO"):
        defaults.update(ONLINE, beta=0.0)
        arguments.setdefault("reward_funcs", sum_of_ids)
    args = getattr(trl, f"{name}Config")(str(folder), **{**defaults, **options})
    return getattr(trl, f"{name}Trainer")(args=args, **arguments)


def vision_trainer(name, rows, folder, dataset=None, arguments=None, **options):
    model, arguments = copy.deepcopy(unpatched_model(rows.family)), dict(arguments or {})
    if name in ("DPO", "KTO"):
        arguments["ref_model"] = copy.deepcopy(model)
    dataset = rows.dataset(FORMS[name]) if dataset is None else dataset
    return trainer_for(name, model, rows.processor, dataset, folder, arguments, **options)


@contextlib.contextmanager
def recording(trainer):
    """Gives a list of every sample in every pass but a decode step: its kind of pass, its ids and its logits."""
    seen, models = [], {"policy": trainer.model, "reference": getattr(trainer, "ref_model", None)}

    def forward(role, model, original, *args, **kwargs):
        output = original(*args, **kwargs)
        record(role, model, kwargs, output)
        return output

    def record(role, model, kwargs, output):
        ids, hidden = kwargs["input_ids"], output[0].detach()
        kind = (
            "loss"
            if torch.is_grad_enabled()
            else "generation"
            if output.get("past_key_values", output.get("cache"))
            else role
        )
        if ids.shape[1] == 1:
            return
        real = kwargs.get("attention_mask")
        if real is None and kind != "generation":
            starts = (kwargs["position_ids"][0] == 0).nonzero()[1:, 0].tolist()
            parts = zip(ids[0].tensor_split(starts), hidden[0].tensor_split(starts), strict=True)
            # On Hopper, TRL pads the row to a multiple of 128, and that padding has position ids like a sample's.
            samples = (part for part in parts if (part[0] != model.generation_config.pad_token_id).any())
        else:
            real = ids != model.generation_config.pad_token_id if kind == "generation" else real.bool()
            # A shared prefill returns the last token's states only.
            samples = ((ids[row, own], hidden[row, own[-hidden.shape[1] :]]) for row, own in enumerate(real))
        seen.extend((kind, own.tolist(), model.lm_head(states).detach()) for own, states in samples)

    with pytest.MonkeyPatch.context() as patch:
        trust_observers(patch, __name__)
        for role, model in models.items():
            if model is not None:
                inner = model.model.forward
                patch.setitem(
                    vars(model.model), "forward", functools.wraps(inner)(functools.partial(forward, role, model, inner))
                )
        yield seen


def assert_as_alone(rows, seen):
    """No row is missing from the loss, and each sample of each pass has the logits that it has alone."""
    assert {rows.index_of(ids) for kind, ids, _ in seen if kind == "loss"} == set(range(len(rows.images)))
    alone = functools.cache(lambda ids: rows.logits_alone(unpatched_model(rows.family), list(ids)))
    for kind, ids, logits in seen:
        assert len(logits) in (len(ids), 1 if kind == "generation" else len(ids))
        torch.testing.assert_close(logits, alone(tuple(ids))[-len(logits) :], atol=1e-3, rtol=0)
