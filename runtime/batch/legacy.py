"""The first form of the fingerprint, which finished folders still hold. The names in it must never change.

It hashes the model's name instead of its weights, and the options as they were spelled.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from orbitquant.runtime.batch.fingerprint import ATTENTION_SCHEDULES, Run, digest
from orbitquant.runtime.batch.tasks import Task, TextRequest
from orbitquant.runtime.embed.body import EmbeddingBody
from orbitquant.runtime.store.conversion import earlier_digests

_SETTINGS = (
    *("max_new_tokens", "seed", "draw", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("negative_prompt", "cfg_scale", "stop", "ignore_eos"),
)
_SONG_KEYS = ("style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id")
_STAGE_KEYS = ("temperature", "top_p", "top_k", "repetition_penalty", "penalty_window", "min_tokens", "max_tokens")


def fingerprints_over_earlier_files(run: Run, task: Task) -> Iterator[str]:
    """Yields the task's fingerprints over the fewer files that earlier releases hashed.

    There is none for a request with tools, since those releases could lose the template for tools.
    """
    if isinstance(task.request, TextRequest) and task.request.settings.tools:
        return
    identity = run.facts.identity | {"files": earlier_digests(run.facts.identity["files"])}
    earlier_run = replace(run, facts=replace(run.facts, identity=identity))
    for attention in ATTENTION_SCHEDULES:
        yield earlier_run.fingerprint(task, attention)


def legacy_fingerprints(run: Run, task: Task) -> Iterator[str]:
    """Yields the task's fingerprint for each way to spell the run's loading flags.

    There is none if the run or the task uses something that this form cannot express.
    """
    facts = run.facts
    options = run.options
    request = _hashed_request(task)
    if request is None or facts.has_adapter or options.revision is not None:
        return
    recipe = facts.identity["recipe"]
    calibration = facts.identity["calibration"]
    is_text = isinstance(task.request, TextRequest)
    # A flag that had no effect on the result may have had any value.
    spellings: dict[str, list[object]] = {
        "model": [run.model],
        "recipe": [recipe, None] if recipe == facts.default_recipe else [recipe],
        "calibration": [calibration] if calibration else ["quick", "none", "full"],
        "vae": [None if is_text else options.vae],
        "format": ["flac", "wav"] if is_text else [run.audio_format],
        "kv": [facts.kv],
        "attention": list(ATTENTION_SCHEDULES),
        "dtype": [options.dtype],
    }
    for values in product(*spellings.values()):
        yield digest([dict(zip(spellings, values, strict=True)), request])


def _hashed_request(task: Task) -> dict[str, Any] | None:
    """The request as this form hashes it, or None if it asks for something that came later."""
    request = task.request
    if isinstance(request, EmbeddingBody):
        return None
    if not isinstance(request, TextRequest):
        config = {
            "abc": _pick(request.config.abc, _STAGE_KEYS),
            "semantic": _pick(request.config.semantic, _STAGE_KEYS),
            "ode_steps": request.config.ode_steps,
        }
        return _pick(request, _SONG_KEYS) | {"config": config}

    settings = request.settings
    for name, declaration in settings.declarations():
        came_later = name not in _SETTINGS and not declaration.is_ab_switch
        if came_later and getattr(settings, name) != getattr(type(settings), name):
            return None
    hashed_settings = _pick(settings, _SETTINGS) | {"generator": None, "capture_sampling": True}
    return _pick(request, ("prompt", "system", "raw")) | {"settings": hashed_settings}


def _pick(owner: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}
