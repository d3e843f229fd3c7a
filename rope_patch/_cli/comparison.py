"""The doctor's comparisons. The unpatched model gets only inputs that every release handles correctly."""

import importlib.util
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

import rope_patch
from rope_patch._models import FAMILIES
from rope_patch.testing import tiny_model

_FAMILIES = ("llama", "qwen3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "deepseek_v3")
_FIRST, _SECOND = list(range(10, 19)), list(range(40, 45))
# A wrong rotation changes these weights' gradients most, so they are also compared apart from the rest.
_ROTATED = re.compile(r"\.(q|k|q_b|kv_a)_(proj|norm)|\.qkv\.")

Scores = dict[str, Tensor]
# Takes a model, and whether the plugin is on.
Scenario = Callable[[Any, bool], Scores]


@dataclass
class Check:
    family: str
    name: str
    outcome: Literal["ok", "MISMATCH", "ERROR", "not run"]
    detail: str

    @property
    def failed(self) -> bool:
        return self.outcome in ("MISMATCH", "ERROR")


def run(device: str) -> list[Check]:
    transformers.logging.set_verbosity_error()
    logging.getLogger("rope_patch").setLevel(logging.ERROR)
    dtype = torch.float32
    if device == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    families = [name for name in _FAMILIES if importlib.util.find_spec(FAMILIES[name].module.rpartition(".")[0])]
    checks = []
    for number, family in enumerate(families, 1):
        print(f"[{number}/{len(families)}] {family} on {device} in {dtype}", flush=True)
        scenarios = {"training": _training, "generation": _generation, "packing": _packing}
        if FAMILIES[family].multimodal_model:
            scenarios["image"] = _image
        for name, scenario in scenarios.items():
            checks.append(Check(family, name, *_compare(family, scenario, device, dtype)))
    return checks


def _compare(family: str, scenario: Scenario, device: str, dtype: torch.dtype) -> tuple[Any, str]:
    settings: dict[str, Any] = {"initializer_range": 0.1}
    if FAMILIES[family].linear_attention and importlib.util.find_spec("fla"):
        settings["layer_types"] = ["full_attention"] * 2  # FLA's kernels take minutes to tune.
    rope_patch.revert()
    try:
        model = tiny_model(family, **settings).to(device)
        exact = scenario(model, False)
        for weight in model.parameters():  # The buffers stay in fp32, as in from_pretrained.
            weight.data, weight.grad = weight.data.to(dtype), None
        unpatched = exact if dtype == torch.float32 else scenario(model, False)
    except Exception as error:
        return "not run", f"The unpatched model fails with {type(error).__name__}: {error}"
    try:
        rope_patch.apply()
        patched = scenario(model, True)
    except Exception as error:
        return "ERROR", f"{type(error).__name__}: {error}"
    errors = {name: [_error(scores[name], exact[name]) for scores in (patched, unpatched)] for name in exact}
    slack = 1e-3 if dtype == torch.float32 else 0.01
    # In 16 bits, the unpatched model's own distance from fp32 shows how large rounding errors are.
    agrees = all(ours <= 3 * theirs + slack for ours, theirs in errors.values())
    detail = ", ".join(f"{name} {ours:.1e} (unpatched {theirs:.1e})" for name, (ours, theirs) in errors.items())
    return "ok" if agrees else "MISMATCH", f"Relative distance from the unpatched fp32 results: {detail}"


def _error(found: Tensor, exact: Tensor) -> float:
    return float((found.float() - exact).norm() / exact.norm())


def _with_gradients(model: Any, logits: Tensor) -> Scores:
    model.zero_grad()
    logits.float().log_softmax(-1)[:, 7].sum().backward()
    gradients = [(name, weight.grad.flatten()) for name, weight in model.named_parameters() if weight.grad is not None]
    return {
        "logits": logits.detach(),
        "gradients": torch.cat([gradient for _, gradient in gradients]),
        "q and k gradients": torch.cat([gradient for name, gradient in gradients if _ROTATED.search(name)]),
    }


def _tensor(model: Any, rows: list[Any]) -> Tensor:
    return torch.tensor(rows, device=model.device)


def _training(model: Any, patched: bool) -> Scores:
    ids = _tensor(model, [_FIRST, _SECOND + [0] * (len(_FIRST) - len(_SECOND))])
    return _with_gradients(model, model(ids, attention_mask=(ids != 0).long(), use_cache=False).logits[ids != 0])


def _generation(model: Any, patched: bool) -> Scores:
    ids = _tensor(model, [_FIRST, [0] * (len(_FIRST) - len(_SECOND)) + _SECOND])
    # The tokens are forced, since rounding could decide a near tie either way.
    output = model.generate(
        ids, attention_mask=(ids != 0).long(), max_new_tokens=3, do_sample=False, output_logits=True,
        return_dict_in_generate=True, prefix_allowed_tokens_fn=lambda *_: [7],
    )  # fmt: skip
    return {"logits": torch.cat(output.logits)}


def _packing(model: Any, patched: bool) -> Scores:
    if patched:
        positions = _tensor(model, [[*range(len(_FIRST)), *range(len(_SECOND))]])
        logits = model(_tensor(model, [_FIRST + _SECOND]), position_ids=positions, use_cache=False).logits[0]
    else:
        logits = torch.cat([model(_tensor(model, [ids]), use_cache=False).logits[0] for ids in (_FIRST, _SECOND)])
    return _with_gradients(model, logits)


def _image(model: Any, patched: bool) -> Scores:
    """Two images of 2 x 3 tokens. The unpatched model is given their positions, and the plugin computes them."""
    config, tower = model.config, model.config.vision_config
    image = [config.vision_start_token_id, *[config.image_token_id] * 6, config.vision_end_token_id]
    ids = _tensor(model, [image * 2])
    once = [[0] * 3, *([1, 1 + row, 1 + column] for row in range(2) for column in range(3)), [4] * 3]
    positions = torch.cat([_tensor(model, once), _tensor(model, once) + 5]).T[:, None]
    pixels = torch.randn(48, 6 * tower.patch_size**2, generator=torch.Generator().manual_seed(0))
    output = model(
        ids, attention_mask=torch.ones_like(ids), position_ids=None if patched else positions, use_cache=False,
        pixel_values=pixels.to(model.device, model.dtype), image_grid_thw=_tensor(model, [[1, 4, 6]] * 2),
    )  # fmt: skip
    return _with_gradients(model, output.logits[0])
