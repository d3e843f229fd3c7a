"""Draws legitimate calls that are not the usual ones. Each comes with what its samples score alone."""

import contextlib
import copy
import functools
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
import transformers

from rope_patch._models import FAMILIES
from rope_patch.testing._processors import PAD
from tests.forward.vision.reference import Sample, cache_of, logits_alone, media_of, model_of
from tests.support.stack import DEVICE, has_family

KINDS = [name for name in ("llama", "mistral", "qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5") if has_family(name)]


@dataclass
class Call:
    said: dict
    model: object
    # Returns the logits of the real tokens, and the tokens that were generated.
    run: Callable
    # Given those tokens, the same logits from each sample alone, with every position written out.
    reference: Callable


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.said = {"seed": seed}

    def pick(self, name, *options):
        self.said[name] = self.choice(options)
        return self.said[name]


@functools.cache
def model_for(family, attention):
    return model_of(family, attention=attention, **({"sliding_window": 4} if family == "mistral" else {}))


def draw_call(seed):
    draw = Draw(seed)
    family = draw.pick("family", *KINDS)
    model = model_for(family, draw.pick("attention", "sdpa", "sdpa", "eager"))
    media = bool(FAMILIES[family].media) and draw.pick("media", True, True, False)
    samples = [_sample(draw, family, media) for _ in range(draw.pick("rows", 1, 2, 3))]
    draw.said["samples"] = [sample.ids for sample in samples]
    kind = draw.pick("kind", "forward", "forward", "cached", "generate")
    run, reference = {"forward": _forward, "cached": _cached, "generate": _generate}[kind](draw, model, samples)
    hook = draw.pick("hook", *[None] * 6, *THIRD_PARTY_HOOKS)

    def in_company():
        model.model.__dict__.update({"rope_deltas": None} if FAMILIES[family].media else {})
        torch.manual_seed(seed)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if hook:
                THIRD_PARTY_HOOKS[hook](model, stack)
            return run()

    return Call(draw.said, model, in_company, reference)


def _sample(draw, family, media):
    sample = Sample(family).text(draw.randint(1, 4))
    for _ in range(draw.randint(0, 2) if media else 0):
        sizes = draw.randint(1, 3), draw.randint(1, 3)
        sample.image(*sizes) if draw.random() < 0.75 else sample.video(draw.randint(1, 2), *sizes)
        sample.text(draw.randint(0, 2))
    return sample.text(draw.randint(1, 4))


def _alone(model, sample, positions=None):
    if positions is None and FAMILIES[sample.family].media:
        return logits_alone(model, sample)
    ids = torch.tensor([sample.ids], device=DEVICE)
    positions = None if positions is None else torch.tensor([positions], device=DEVICE)
    return model(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False).logits[0]


def _laid_out(draw, rows, sides):
    """A function that pads one list for each row as the ids are padded, and the mask."""
    side, spare = draw.pick("side", *sides), draw.pick("spare", 0, 0, 2)
    width = max(map(len, rows)) + spare
    lefts = [{"left": width - len(row), "right": 0, "both": (width - len(row)) // 2}[side] for row in rows]

    def lay(values, fill=0):
        filled = [
            [fill] * left + list(row) + [fill] * (width - left - len(row))
            for left, row in zip(lefts, values, strict=True)
        ]
        return torch.tensor(filled, device=DEVICE)

    return lay, lay([[1] * len(row) for row in rows])


def _inputs(draw, model, samples, lay, packed=False):
    def join(name):
        return (
            [[x for sample in samples for x in getattr(sample, name)]]
            if packed
            else [getattr(sample, name) for sample in samples]
        )

    inputs = {"input_ids": lay(join("ids"), PAD), **media_of(samples)}
    if FAMILIES[samples[0].family].media and hasattr(model.model, "compute_3d_position_ids"):
        inputs["mm_token_type_ids"] = lay(join("types"))
    if draw.pick("embeddings", False, False, True):
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    return inputs


ODD_POSITIONS = {
    "offset": lambda draw, n: range(7, 7 + n),
    "gaps": lambda draw, n: accumulate(draw.randint(1, 3) for _ in range(n)),
    "grouped": lambda draw, n: [index // 2 for index in range(n)],
    "shuffled": lambda draw, n: draw.sample(range(n), n),
    "reversed": lambda draw, n: range(n, 0, -1),
    "zeros": lambda draw, n: [0] * n,
    "any": lambda draw, n: [draw.randint(0, 5) for _ in range(n)],
    "fractions": lambda draw, n: [index / 4 for index in range(n)],
}


def _reads_as_packed(positions):
    """Such a row has two right answers, and the plugin's is the documented one."""
    steps = list(pairwise(positions))
    lowest = min(positions)
    restarts = any(after == lowest for _, after in steps)
    return restarts and max(positions) > lowest and all(after > before or after == lowest for before, after in steps)


def _forward(draw, model, samples):
    has_media = bool(media_of(samples))
    forms = ["none", "counted", "packed", *([] if has_media else ODD_POSITIONS)]
    form = draw.pick("positions", *forms, *(["3 rows", "4 rows"] * 2 if FAMILIES[samples[0].family].media else []))
    counts, odd = [list(range(len(sample.ids))) for sample in samples], [None] * len(samples)
    if form in ODD_POSITIONS:
        odd = [list(ODD_POSITIONS[form](draw, len(count))) for count in counts]
        counts = odd = [count if _reads_as_packed(row) else row for row, count in zip(odd, counts, strict=True)]
        draw.said["position_ids"] = odd
    rows = [[position for count in counts for position in count]] if form == "packed" else counts
    lay, real = _laid_out(draw, rows, ("left", "right", "both"))
    inputs = _inputs(draw, model, samples, lay, form == "packed")
    positions = lay(rows, draw.pick("pad position", 0, int(form != "zeros")))
    if form.endswith("rows"):
        mrope = [lay([sample.positions[axis].tolist() for sample in samples]) for axis in range(3)]
        positions = torch.stack([positions, *mrope][-int(form[0]) :])
    if form != "none":
        inputs["position_ids"] = (
            positions.int() if form != "fractions" and draw.pick("int32", False, True) else positions
        )
    lengths = [len(sample.ids) for sample in samples]
    inputs["attention_mask"] = _mask(draw, real, lengths if form == "packed" else None)
    if draw.pick("cu_seq_lens", False, False, False, True):
        ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
        inputs.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=max(lengths), max_length_k=max(lengths))
    inputs["use_cache"] = draw.pick("use_cache", False, True)
    inputs.update(draw.pick("options", {}, {}, {"return_dict": False}, {"output_hidden_states": True}))

    def reference(_):
        return torch.cat([_alone(model, sample, row) for sample, row in zip(samples, odd, strict=True)])

    return lambda: (model(**inputs)[0][real.bool()], None), reference


def _mask(draw, real, packed_lengths):
    forms = ["long", "long", "bool", "int32", "uint8", "float32", "bfloat16", "4-D", "4-D float", "4-D inf"]
    form = draw.pick("mask", *forms, *[None] * 6 * bool(real.all()))
    if form is None or not form.startswith("4-D"):
        return form and real.to(getattr(torch, form))
    sample = real.clone()
    if packed_lengths:
        sample[real.bool()] = (
            torch.arange(1, len(packed_lengths) + 1).repeat_interleave(torch.tensor(packed_lengths)).to(DEVICE)
        )
    allowed = (sample[:, :, None] == sample[:, None]).tril()[:, None]
    if form == "4-D":
        return allowed & real.bool()[:, None, None]
    return torch.zeros(allowed.shape, device=DEVICE).masked_fill(~allowed, -torch.inf if form == "4-D inf" else -1e9)


def _rebuilt(cache):
    return transformers.DynamicCache([(layer.keys, layer.values) for layer in cache.layers])


def _edit(draw, rows):
    """A change to a cache, the rows that it leaves, and how many columns it takes off."""
    name = draw.pick("edit", "none", "deepcopy", "pickle", "rebuilt", "rebuilt", "crop", "repeat", "select", "reorder")
    order = {"repeat": [row for row in range(rows) for _ in "ab"], "select": [rows - 1], "reorder": range(rows)[::-1]}
    order = torch.tensor(order.get(name, range(rows)), device=DEVICE)
    edits = {
        "none": lambda cache: cache,
        "deepcopy": copy.deepcopy,
        "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
        "rebuilt": _rebuilt,
        "crop": lambda cache: cache.crop(-1) or cache,
        "repeat": lambda cache: cache.batch_repeat_interleave(2) or cache,
        "select": lambda cache: cache.batch_select_indices(order) or cache,
        "reorder": lambda cache: cache.reorder_cache(order) or cache,
    }
    return edits[name], order, int(name == "crop")


def _continued(sample, cropped, tokens):
    sample = copy.deepcopy(sample)
    for part in (sample.ids, sample.types, sample.places):
        del part[len(part) - cropped :]
    return sample.tokens(*tokens)


def _cached(draw, model, samples):
    lay, real = _laid_out(draw, [sample.ids for sample in samples], ("left",))
    prompt = {**_inputs(draw, model, samples, lay), "attention_mask": real}
    edit, order, cropped = _edit(draw, len(samples))
    steps = draw.pick("steps", [1], [1, 1], [3], [2, 1])
    wholes = [_continued(samples[row], cropped, range(11, 11 + sum(steps))) for row in order.tolist()]
    masked, told = draw.pick("masked", True, False), draw.pick("told", None, None, "counted", "mrope", "cache_position")
    again = draw.pick("edited at each step", False, True) and draw.said["edit"] in ("deepcopy", "rebuilt")

    def run():
        cache = edit(cache_of(model(**prompt, use_cache=True)))
        mask, logits, left = real[order, : real.shape[1] - cropped], [], sum(steps)
        for length in steps:
            mask = torch.nn.functional.pad(mask, (0, length), value=1)
            ids = torch.tensor([sample.ids[-left:][:length] for sample in wholes], device=DEVICE)
            inputs = {"attention_mask": mask} if masked else {}
            if told == "cache_position":
                inputs[told] = torch.arange(mask.shape[1] - length, mask.shape[1], device=DEVICE)
            elif told == "mrope" and FAMILIES[wholes[0].family].media:
                inputs["position_ids"] = torch.stack([sample.positions[:, -left:][:, :length] for sample in wholes], 1)
            elif told:
                inputs["position_ids"] = mask.cumsum(1)[:, -length:] - 1
            logits.append(model(input_ids=ids, past_key_values=cache, use_cache=True, **inputs).logits)
            cache, left = edit(cache) if again else cache, left - length
        return torch.cat(logits, 1), None

    return run, lambda _: torch.stack([_alone(model, whole)[-sum(steps) :] for whole in wholes])


MODES = {
    "greedy": {},
    "beams": {"num_beams": 2, "num_return_sequences": 2, "output_scores": True},
    "samples": {"do_sample": True, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "lookup": {"prompt_lookup_num_tokens": 2},
    "chunks": {"prefill_chunk_size": 3},
}


def _generate(draw, model, samples):
    lay, real = _laid_out(draw, [sample.ids for sample in samples], ("left", "left", "left", "right"))
    inputs, options = {**_inputs(draw, model, samples, lay), "attention_mask": real}, MODES[draw.pick("mode", *MODES)]
    copies = options.get("num_return_sequences", 1)
    if draw.pick("told", False, False, False, True):
        axes = [lay([sample.positions[axis].tolist() for sample in samples]) for axis in range(3)]
        inputs["position_ids"] = torch.stack(axes) if FAMILIES[samples[0].family].media else axes[0]
    resumed = "input_ids" in inputs and draw.pick("resumed", None, None, None, "kept", "rebuilt", "with pixels")

    def run():
        given = dict(inputs)
        if resumed:
            columns = ("input_ids", "attention_mask", "mm_token_type_ids", "position_ids")
            prompt = {name: value[..., :-1] if name in columns else value for name, value in inputs.items()}
            cache = cache_of(model(**prompt, use_cache=True))
            cache = _rebuilt(cache) if resumed == "rebuilt" else cache
            if copies > 1:
                cache.batch_repeat_interleave(copies)
            given = {name: value for name, value in inputs.items() if name in columns or resumed == "with pixels"}
            given["past_key_values"] = cache
        output = model.generate(
            **given, **{"do_sample": False, **options}, max_new_tokens=2, eos_token_id=None, output_logits=True,
            return_dict_in_generate=True, suppress_tokens=list(range(256, 266)),
        )  # fmt: skip
        beams = output.get("beam_indices")
        steps = [logits if beams is None else logits[beams[:, step]] for step, logits in enumerate(output.logits)]
        return torch.stack(steps, 1), output.sequences[:, -2:].tolist()

    def reference(tokens):
        return torch.stack(
            [_alone(model, _continued(samples[row // copies], 0, own))[-3:-1] for row, own in enumerate(tokens)]
        )

    return run, reference


def _decoder(model):
    return getattr(model.model, "language_model", model.model)


def _attention(model):
    return _decoder(model).layers[-1].self_attn


def _reads_the_mask(module, args, kwargs):
    if (mask := kwargs.get("attention_mask")) is not None and not isinstance(mask, dict):
        return args, {**kwargs, "attention_mask": mask.clone()}


def _hooked(find):
    return lambda model, stack: stack.enter_context(
        find(model).register_forward_pre_hook(_reads_the_mask, with_kwargs=True)
    )


def _subclassed(find):
    def change(model, stack):
        module = find(model)
        base = type(module)

        def forward(self, *args, **kwargs):
            args, kwargs = _reads_the_mask(self, args, kwargs) or (args, kwargs)
            return base.forward(self, *args, **kwargs)

        module.__class__ = type(base.__name__, (base,), {"forward": forward})
        stack.callback(setattr, module, "__class__", base)

    return change


_PLACES = {
    "model": lambda model: model.model,
    "decoder": _decoder,
    "layer": lambda model: _decoder(model).layers[-1],
    "attention": _attention,
}
THIRD_PARTY_HOOKS = {
    f"{how.__name__[1:]} {place}": how(find) for how in (_hooked, _subclassed) for place, find in _PLACES.items()
}
