"""vLLM reads the checkpoint's config, so a scaling that was set after loading must be handed to it."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from rope_patch._errors import RopePatchError
from rope_patch._integrations.trl.models import checkpoint_of, unsaved_yarn
from rope_patch._models.releases import has_rope_parameters
from rope_patch._patching import Function, Ledger, parameter_names, require
from rope_patch._reporting import notices
from rope_patch._rotary import settings
from rope_patch._rotary.scaling import Scaling

_SAVE_IT = "save the scaled model with save_pretrained, and load that folder in both the trainer and vLLM"

# The trainer whose __init__ is running. It has its model by the time that it starts vLLM.
_trainer: ContextVar[Any] = ContextVar("trainer", default=None)


def install(module: ModuleType, ledger: Ledger) -> None:
    ledger.wrap(require(module, "LLM"), "__init__", _start_with_the_scaling)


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
            kwargs["hf_overrides"] = {**_overrides(policy, yarn), **(kwargs.get("hf_overrides") or {})}
            notices.repaired("vllm_scaling", f"vLLM would start without the policy's scaling, {yarn}. It now has it.")
        original(self, *args, **kwargs)

    return init


def _overrides(policy: Any, yarn: Scaling) -> dict[str, Any]:
    if "mrope_section" in yarn.parameters:
        raise RopePatchError(
            "vLLM works out YaRN's frequencies for M-RoPE models in another way than transformers, so it would sample "
            "from another policy than the one that is trained. Set use_vllm=False, or train without scaling."
        )
    # vLLM puts these in place of the config's own, so they have to be whole.
    keys = ["rope_parameters"] if has_rope_parameters(type(policy.config)) else ["rope_parameters", "rope_scaling"]
    return {**{key: dict(yarn.parameters) for key in keys}, "max_position_embeddings": yarn.covered_length}


def check(trainer: Any) -> None:
    """Refuse an engine or a server that is seen to lack the policy's scaling."""
    if not getattr(trainer, "use_vllm", False) or not (yarn := unsaved_yarn(trainer.model)):
        return
    overrides, owner = _overrides(trainer.model, yarn), getattr(trainer, "vllm_generation", trainer)
    if (engine := getattr(owner, "llm", None)) is not None:
        if settings.read_scaling(engine.llm_engine.model_config.hf_text_config).factor != yarn.factor:
            raise RopePatchError(
                f"vLLM was started without the policy's scaling, {yarn}. Call rope_patch.apply(model, ..., "
                f'scaling="yarn") before whatever starts it, or {_SAVE_IT}.'
            )
    elif (client := getattr(owner, "vllm_client", None)) is not None:  # only the main process has one
        _check_server(client, checkpoint_of(trainer.model), yarn, overrides)


def _check_server(client: Any, checkpoint: str, yarn: Scaling, overrides: dict[str, Any]) -> None:
    response = client.session.get(f"{client.base_url}/server_info", params={"config_format": "json"}, timeout=60)
    served = response.json()["vllm_config"]["model_config"] if response.status_code == 200 else {}
    given = served.get("hf_overrides") or {}
    found = given.get("rope_parameters") or given.get("rope_scaling")
    if found and Scaling.merged(yarn.limit, found).parameters == yarn.parameters:
        return
    way_out = f"Start it with --hf-overrides {shlex.quote(json.dumps(overrides))}, or {_SAVE_IT}."
    if found or served.get("model") == checkpoint:
        raise RopePatchError(f"The vLLM server runs without the policy's scaling, {yarn}. {way_out}")
    message = f"the vLLM server does not show whether it has the policy's scaling, {yarn}, which it needs."
    notices.say_once("vllm_server", f"{message} {way_out}")
