"""Passes the policy's RoPE scaling to vLLM, which reads the checkpoint's config and would miss a later change."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from packaging.version import Version

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl.models import checkpoint_of, saved_config, unsaved_yarn
from rope_patch._models.releases import has_rope_parameters
from rope_patch._patching import Function, Ledger, parameter_names, require
from rope_patch._reporting import notices, versions
from rope_patch._rotary import merging, settings, spelling
from rope_patch._rotary.scaling import KEPT_KEYS, Scaling

_SAVE_ADVICE = "save the scaled model with save_pretrained, and load that folder in both the trainer and vLLM"

# The trainer, or TRL's VLLMGeneration, that is being built. Its `model` is set before it starts vLLM.
_trainer: ContextVar[Any] = ContextVar("trainer", default=None)


def install(module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(require(module, "LLM"), "__init__", _start_with_the_scaling)


def install_for_any_trainer(module: ModuleType, ledger: Ledger) -> None:
    """In recent TRL releases, nearly every trainer starts vLLM through `VLLMGeneration`."""
    require(generation := require(module, "VLLMGeneration"), "_init_vllm")
    ledger.around(generation, "_init_vllm", lambda owner, _: building(owner))


@contextlib.contextmanager
def building(trainer: Any) -> Iterator[None]:
    token = _trainer.set(trainer)
    try:
        yield
    finally:
        _trainer.reset(token)


def _start_with_the_scaling(original: Function) -> Function:
    parameter_names(original, "model", "hf_overrides")

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        policy = getattr(_trainer.get(), "model", None)
        if policy is not None and str(kwargs.get("model")) == checkpoint_of(policy) and (yarn := unsaved_yarn(policy)):
            _refuse_other_mrope_frequencies(policy, yarn, _installed_release(), kwargs.get("video_pruning_rate"))
            kwargs["hf_overrides"] = {**_overrides(policy, yarn), **(kwargs.get("hf_overrides") or {})}
            notices.repaired("vllm_scaling", f"vLLM would start without the policy's scaling, {yarn}, so it was added.")
        original(self, *args, **kwargs)

    return init


def _installed_release() -> str | None:
    return versions.installed(["vllm"]).get("vllm")


def _refuse_other_mrope_frequencies(policy: Any, yarn: Scaling, release: str | None, prunes_videos: Any) -> None:
    """Refuse YaRN with M-RoPE where vLLM computes YaRN's ramp from four times the trained length."""
    is_fixed = release is not None and Version(release).release >= (0, 36) and not prunes_videos
    is_exception = is_fixed and policy.config.model_type.startswith(("qwen3_vl", "qwen3_5"))
    if "mrope_section" in yarn.parameters and not is_exception:
        raise RopePatchError(
            "vLLM computes YaRN's frequencies for M-RoPE models differently from transformers, so it would sample "
            "from a different policy than the one being trained. Set use_vllm=False, or train without scaling. For "
            "Qwen3-VL and Qwen3.5, you can also use vLLM 0.36 or later without video pruning."
        )


def _path_to_text_config(policy: Any) -> list[str]:
    """Return the keys that lead to the text config. vLLM loads the whole config, even for a text-only policy."""
    config, path = saved_config(policy) or policy.config, []
    while name := next((name for name in merging.NESTED if hasattr(vars(config).get(name), "model_type")), None):
        config = getattr(config, name)
        path.append(name)
    return path


def _overrides(policy: Any, yarn: Scaling) -> dict[str, Any]:
    # vLLM may replace the config's settings with these, so they must be complete and cover every layer type.
    text = settings.text_config(policy.config)
    by_layer_type = spelling.by_layer_type(getattr(text, "rope_parameters", None))
    parameters = json.dumps(text.rope_parameters if by_layer_type else dict(yarn.parameters))
    keys = ["rope_parameters"] if has_rope_parameters(type(text)) else ["rope_parameters", "rope_scaling"]
    overrides = {**{key: json.loads(parameters) for key in keys}, "max_position_embeddings": yarn.covered_length}
    # vLLM sets an override on the config that it names, and does not pass it down to the text config.
    for name in reversed(_path_to_text_config(policy)):
        overrides = {name: overrides}
    return overrides


def check(trainer: Any) -> None:
    """Raise `RopePatchError` if the trainer's vLLM engine or server lacks the policy's scaling."""
    # The asynchronous trainers always use a server, and have no `use_vllm`.
    if not getattr(trainer, "use_vllm", hasattr(trainer, "vllm_client")) or not (yarn := unsaved_yarn(trainer.model)):
        return
    owner = getattr(trainer, "vllm_generation", trainer)
    if (engine := getattr(owner, "llm", None)) is not None:
        config = engine.llm_engine.model_config
        pruning = getattr(getattr(config, "multimodal_config", None), "video_pruning_rate", None)
        _refuse_other_mrope_frequencies(trainer.model, yarn, _installed_release(), pruning)
        if settings.read_scaling(config.hf_text_config).factor != yarn.factor:
            raise RopePatchError(
                f"vLLM was started without the policy's scaling, {yarn}. Call rope_patch.apply(model, ..., "
                f'scaling="yarn") before whatever starts it, or {_SAVE_ADVICE}.'
            )
    elif (client := getattr(owner, "vllm_client", None)) is not None:  # only the main process has one
        _check_server(client, trainer.model, yarn)


def _get_json(client: Any, endpoint: str) -> dict[str, Any]:
    if not hasattr(client, "session"):  # the asynchronous trainers' client
        return {}
    response = client.session.get(f"{client.base_url}/{endpoint}", params={"config_format": "json"}, timeout=60)
    return response.json() if response.status_code == 200 else {}


def _check_server(client: Any, policy: Any, yarn: Scaling) -> None:
    served = _get_json(client, "server_info").get("vllm_config", {}).get("model_config", {})
    if "mrope_section" in yarn.parameters:
        pruning = (served.get("multimodal_config") or {}).get("video_pruning_rate")
        _refuse_other_mrope_frequencies(policy, yarn, _get_json(client, "version").get("version"), pruning)
    given = outermost = served.get("hf_overrides") or {}
    for name in (path := _path_to_text_config(policy)):
        given = given.get(name) or {}
    found: Any = given.get("rope_parameters") or given.get("rope_scaling")
    found = found.get(merging.FULL) if spelling.by_layer_type(found) else found
    # In a nested config, vLLM merges the override into the checkpoint's settings.
    kept = {key: yarn.parameters.get(key) for key in KEPT_KEYS if path}
    if found and Scaling.merged(yarn.limit, kept, found).parameters == yarn.parameters:
        return
    advice = f"Start it with --hf-overrides {shlex.quote(json.dumps(_overrides(policy, yarn)))}, or {_SAVE_ADVICE}."
    if found or outermost.keys() & merging.KEYS or served.get("model") == checkpoint_of(policy):
        raise RopePatchError(f"The vLLM server runs without the policy's scaling, {yarn}. {advice}")
    message = f"rope_patch cannot see whether the vLLM server has the policy's scaling, {yarn}, which it needs."
    notices.say_once("vllm_server", f"{message} {advice}")
