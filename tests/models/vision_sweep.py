"""Builds each image-text-to-text architecture tiny, and tries the adapter on it.

``python -m tests.models.vision_sweep`` rewrites the table in docs/families.md.
"""

import inspect
import re
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import rope_patch
from rope_patch._batch import placeholders
from rope_patch._forward import context
from rope_patch._models import FAMILIES, adapters
from rope_patch._reporting import optimisations
from rope_patch.testing._shrink import _settings
from tests.support import vision_models
from tests.support.process import ROOT

ARCHITECTURES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
PAGE = ROOT / "docs/families.md"
_TABLE = re.compile(r"(?<=<!-- vision sweep -->\n).*?(?=<!-- end -->)", re.DOTALL)
SHARED, RIGHT, MROPE, NOT_COVERED = RESULTS = (
    "Right, and each token runs once", "Right, with every copy computed", "An M-RoPE family, tested by itself",
    "Reported as not covered",
)  # fmt: skip
_SIDE, _PATCH = 32, 4
# What the rule for shrinking cannot know. A dotted name is a setting of a part.
_WINDOWS = {"vision_config.window_size": 16, "vision_config.fullatt_block_indexes": [1]}
SETTINGS = {
    "aria": {"projector_patch_to_query_dict": {64: 4}, "max_value_projector_patch_to_query_dict": 4},
    "deepseek_vl_hybrid": {"high_res_vision_config.global_attn_indexes": [1]},
    "exaone4_5": _WINDOWS,
    "gemma4_unified": {
        "vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
        "text_config.use_bidirectional_attention": "vision",
    },
    "hyperclovax_vision_v2": _WINDOWS,
    "janus": {
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 64, "projection_dim": 32},
        "vision_config.use_qk_norm": False,
    },
    "kimi_k25": {"projection_hidden_size": 32},
    "llava_next_video": {"image_grid_pinpoints": [[_SIDE, _SIDE]]},
    # Top-k breaks ties by the row's width, so there must be none.
    "mistral_large4": {"text_config.index_n_heads": 32},
    "muse_glimmer": {"out_hidden_size": 128, "projector_hidden_size": 32},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}


def _shrunk_config(name):
    config = transformers.AutoConfig.for_model(name)
    settings = _settings(config)
    for key, value in settings.items():
        if isinstance(value, dict) and "vision" in key:
            for size, tiny in (("image_size", _SIDE), ("patch_size", _PATCH)):
                if size in value:
                    value[size] = tiny if isinstance(value[size], int) else [tiny, tiny]
            for width in value.keys() & {"out_hidden_size", "text_hidden_size", "projection_dim", "output_dim"}:
                value[width] = 32
    for number, key in enumerate(sorted(key for key in settings if re.fullmatch(r".*token_(id|index)", key))):
        settings[key] = settings[key] if key[:3] in ("pad", "bos", "eos") else 260 + number
    for path, value in SETTINGS.get(name, {}).items():
        *parts, key = path.split(".")
        owner = settings
        for part in parts:
            owner = owner[part]
        owner[key] = value
    return type(config)(**settings)


def build(name):
    config = vision_models.BUILDERS[name]()[0] if name in vision_models.BUILDERS else _shrunk_config(name)
    with torch.device("meta"):
        size = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    if size > 30_000_000:
        raise ValueError(f"it still has {size:,} weights")
    return vision_models.from_config(config).eval()


def _image_layouts(model, generator):
    """One image, in each of the ways in which models take them."""
    tower, names = model.config.vision_config, inspect.signature(model.base_model.forward).parameters
    side, patch = (getattr(tower, key, None) or default for key, default in (("image_size", _SIDE), ("patch_size", 4)))
    side, patch = (value if isinstance(value, int) else value[0] for value in (side, patch))

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    if "image_grid_thw" in names:
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
        grid |= {"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in names else {}
        for shape in ((6 * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield {"pixel_values": noise(16, *shape), **grid}
    elif "image_position_ids" in names:
        for count, width in ((6, patch), (2, getattr(tower, "model_patch_size", patch))):
            positions = torch.cartesian_prod(torch.arange(count), torch.arange(count))[None]
            yield {"pixel_values": noise(1, count**2, 3 * width**2), "image_position_ids": positions}
    elif "spatial_shapes" in names:
        shapes = {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": torch.ones(1, 16, dtype=torch.long)}
        yield {"pixel_values": noise(1, 16, 3 * patch**2), **shapes}
    else:
        more = {"high_res_pixel_values": noise(1, 3, _SIDE, _SIDE)} if "high_res_pixel_values" in names else {}
        sizes = {"image_sizes": torch.tensor([[side, side]])} if "image_sizes" in names else {}
        for shape in ((3, side, side), (2, 3, side, side)):
            yield {"pixel_values": noise(1, *shape), **more}
            yield {"pixel_values": noise(1, *shape), **more, **sizes}


def image_for(model, seed):
    """An image's arguments, and its number of placeholders."""
    errors = []
    for image in _image_layouts(model, torch.Generator().manual_seed(seed)):
        try:
            with torch.no_grad():
                output = model.base_model.get_image_features(**image)
            features = output["pooler_output"] if isinstance(output, dict) else output
            return image, sum(part.shape[:-1].numel() for part in features)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}"[:150])
    raise ValueError(f"it takes none of the known image layouts: {errors}")


def samples_for(model, adapter):
    """Rows that share a prompt and an image, one that differs in its pixels alone, and rows with two images or none."""
    token, pictures = placeholders.tokens_in(model.config)["image"], [image_for(model, seed) for seed in (0, 1)]
    rows = [([0], [20, 21, 22]), ([0], [23]), ([1], [20, 21, 22]), ([1, 0], [24, 25]), ([], [26, 27]), ([0], [20, 28])]
    for shown, answer in rows:
        prompt = [7, 8, *(part for index in shown for part in (*[token] * pictures[index][1], 9)), 10, 11]
        ids = torch.tensor([prompt + answer])
        is_answer = torch.arange(ids.shape[1])[None] >= len(prompt)
        sample = {"input_ids": ids, "labels": ids.masked_fill(~is_answer, -100)}
        if adapter.bidirectional:
            sample[adapter.token_types] = (is_answer if adapter.bidirectional == "prefix" else ids == token).long()
        yield sample, [pictures[index][0] for index in shown]


def padded(samples):
    def stacked(rows, value):
        return torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], True, value)

    text = {key: stacked([own[key] for own, _ in samples], -100 * (key == "labels")) for key in samples[0][0]}
    text["attention_mask"] = stacked([torch.ones_like(own["input_ids"]) for own, _ in samples], 0)
    return text | adapters.join([image for _, images in samples for image in images])


def packed(samples):
    text = {key: torch.cat([own[key] for own, _ in samples], 1) for key in samples[0][0]}
    text["position_ids"] = torch.cat([torch.arange(own["input_ids"].shape[1]) for own, _ in samples])[None]
    return text | adapters.join([image for _, images in samples for image in images])


def gradient(model, *batches):
    model.zero_grad()
    for batch in batches:
        logits = model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(
            logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum"
        )
        loss.backward()
    gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters())
    return torch.cat([part.flatten() for part in gradients])


def _assert_close(what, found, expected):
    assert (error := (found - expected).norm() / expected.norm()) < 1e-3, f"{what}: off by {error:.2g}"


def _try_the_adapter(model, adapter):
    samples = list(samples_for(model, adapter))
    expected = gradient(model, *(text | adapters.join(images) for text, images in samples))
    text, images = samples[0]
    other_pixels = gradient(model, text | adapters.join(samples[2][1])) - gradient(model, text | adapters.join(images))
    assert other_pixels.norm() > 1e-2 * expected.norm(), "the image hardly matters, so nothing would be shown"
    generated = _with_a_generated_placeholder(model, samples)
    with torch.no_grad():
        as_text = model(input_ids=generated["input_ids"][1:, -4:], use_cache=False).logits

    rope_patch.apply(model)
    _assert_close("packed", gradient(model, packed(samples)), expected)
    with rope_patch.each_token_once():
        _assert_close("padded", gradient(model, padded(samples)), expected)
    if adapter.bidirectional != "prefix":
        with context.updated(prompt_length=generated["input_ids"].shape[1] - 2), torch.no_grad():
            _assert_close("a generated placeholder", model(**generated, use_cache=False).logits[1:, -4:], as_text)
    saved = {saving.name: saving.saved for saving in optimisations.summary()}
    return SHARED if saved["shared_prefixes"] and saved["dropped_padding"] else RIGHT


def _with_a_generated_placeholder(model, samples):
    """A row with an image, and a left-padded row of four tokens, which the unpatched model can score alone."""
    batch = padded([samples[0], samples[4]])
    batch["input_ids"][1], batch["attention_mask"][1] = 7, 0
    batch["input_ids"][1, -2], batch["attention_mask"][1, -4:] = adapters.image_token(model), 1
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return {key: value for key, value in batch.items() if key != "labels"}


def run(name):
    """The architecture's row of the table. Raises if it has an adapter and is wrong."""
    rope_patch.revert()
    folder = model_type_to_module_name(name)
    if folder in adapters.ADAPTERS:
        model = build(name)
        return _try_the_adapter(model, adapters.find(model)[1])
    if getattr(FAMILIES.get(folder), "media", None):
        return MROPE
    # These are not run, so their weights are not needed.
    try:
        config = transformers.AutoConfig.for_model(name)
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(config)
    except Exception:
        return "Has no adapter, and its default config could not be built"
    if adapters.find(model)[1] is not None or not any(
        word in key for key in inspect.signature(model.forward).parameters for word in ("pixel", "image", "patches")
    ):
        return "Reuses a model above, or takes no images"
    coverage = rope_patch.apply(model).model
    assert any("images" in gap or "nothing is patched" in gap for gap in coverage.not_covered), coverage
    return NOT_COVERED


def published():
    rows = [line.strip("|").split("|") for line in _TABLE.search(PAGE.read_text())[0].strip().splitlines()[2:]]
    return {name: result.strip() for result, _, names in rows for name in re.findall(r"`(.+?)`", names)}


def main():
    groups = defaultdict(list, {result: [] for result in RESULTS})
    for name in ARCHITECTURES:
        groups[run(name)].append(f"`{name}`")
    lines = [f"| {result} | {len(names)} | {', '.join(names)} |" for result, names in groups.items() if names]
    table = "\n".join(["", "| Result | Count | Model types |", "|---|--:|---|", *lines, "", ""])
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
