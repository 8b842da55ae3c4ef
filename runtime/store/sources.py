"""From a name to a model's files: the base that an adapter names, and the cached copy that can stand in for both."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.formats.lora import ADAPTER_CONFIG, read_adapter_config
from orbitquant.formats.tensor_files import INDEX, SINGLE_FILE
from orbitquant.runtime.store.cache import CopyKey, DamagedCopy, find_copy
from orbitquant.runtime.store.cached_tower import seeing_alone
from orbitquant.runtime.store.folder import (
    ModelFolder,
    complete_digests,
    default_recipe,
    embedder_repository,
    refuse_assistant,
    refuse_embeddings,
    refuse_generating,
)
from orbitquant.runtime.store.opening import open_repositories
from orbitquant.runtime.store.repository import Repository, find_repository
from orbitquant.runtime.store.room import Plan
from orbitquant.runtime.store.upkeep import tidy_cache
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.torch_state import plain_torch


@plain_torch()
def open_folder(
    model: str | Path, revision: str | None = None, adapter: str | Path | None = None, plan: Plan | None = None
) -> ModelFolder:
    """Opens a model's own files in order to quantize or verify it, and downloads those that are missing.

    No weights are downloaded if the machine has no room for the `plan`.
    """
    with _repositories(model, revision, adapter, update=False) as (name, base, found_adapter):
        folder = open_repositories(name, base, found_adapter, plan=plan)
    if folder.architecture.is_encoder:
        raise InputError(f"{name} is an encoder, which always runs unquantized. Use it as it is.")
    if folder.architecture.is_assistant:
        refuse_assistant(name)
    return folder


@plain_torch()
def open_model(
    model: str | Path, options: LoadOptions, *, update: bool = False, embeds: bool | None = None, drafts: bool = False
) -> ModelFolder:
    """Opens a model in order to run it. A hub model that has been quantized needs neither the hub nor its source.

    With `update`, the hub is asked for its latest commit. `embeds` says whether it must be an embedding model or must
    not be one. That is checked before any weights are downloaded, and so is the room for its first use. Only a model
    that `drafts` for another may be an assistant.
    """
    with _repositories(model, options.revision, options.adapter, update=update) as (name, base, adapter):
        is_embedder = embedder_repository(base, adapter) is not None
        if embeds and not is_embedder:
            refuse_embeddings(name)
        if embeds is False and is_embedder:
            refuse_generating(name)
        plan = Plan(name, options.recipe or default_recipe(base, adapter), options)
        folder = _copy_or_source(name, base, adapter, plan)
    if folder.architecture.is_assistant and not drafts:
        refuse_assistant(name)
    return folder


def _copy_or_source(name: str, base: Repository, adapter: Repository | None, plan: Plan) -> ModelFolder:
    """Opens the cached copy that can stand in for a model, or else the model's own files."""
    if "model" not in base.facts:  # Only a pinned commit's digests are known without opening its files.
        return open_repositories(name, base, adapter, plan=plan)
    complete_digests(base, adapter)
    try:
        copy = find_copy(CopyKey(name, base, adapter, plan.recipe, plan.options.calibration))
    except DamagedCopy as damage:
        return _open_to_replace(damage, name, base, adapter, plan)
    if copy is None:
        return open_repositories(name, base, adapter, plan=plan)
    return seeing_alone(replace(copy, name=name, base=base, adapter=adapter, stands_in=True))


def _open_to_replace(
    damage: DamagedCopy, name: str, base: Repository, adapter: Repository | None, plan: Plan
) -> ModelFolder:
    """Opens the source from which a damaged copy will be made again."""
    try:
        return open_repositories(name, base, adapter, plan=plan)
    except InputError as error:
        raise InputError(f"{damage} It cannot be made again, since {error}") from None


@contextlib.contextmanager
def _repositories(
    model: str | Path, revision: str | None, adapter_name: str | Path | None, *, update: bool
) -> Iterator[tuple[str, Repository, Repository | None]]:
    """Yields the model's name, its base and its adapter. If the adapter named the base, an error says so."""
    tidy_cache()
    given = find_repository(model, revision, update=update)
    if ADAPTER_CONFIG not in given.files:
        adapter = None if adapter_name is None else find_repository(adapter_name, update=update)
        if adapter and ADAPTER_CONFIG not in adapter.files:
            raise InputError(f"{adapter.name} has no {ADAPTER_CONFIG}. Name a folder that PEFT has saved.")
        yield given.name, given, adapter
    elif adapter_name is not None:
        raise InputError(f"{given.name} has an adapter already, and only one is merged. Leave out --adapter.")
    elif "config.json" in given.files and {SINGLE_FILE, INDEX} & set(given.files):
        yield given.name, given, given  # One folder holds both the base and the adapter.
    else:
        base_name, base_revision = _named_base(given)
        try:
            base = find_repository(base_name, base_revision, update=update)
            if ADAPTER_CONFIG in base.files:
                raise InputError(f"{base.name} has an adapter too.")
            yield given.name, base, given
        except InputError as error:
            raise InputError(
                f"the adapter {given.name} does not open on {base_name}: {error} "
                "To choose its base, name that with --model and the adapter with --adapter."
            ) from None


def _named_base(adapter: Repository) -> tuple[str, str | None]:
    """The name and the revision of the base that an adapter's config names."""
    if "base" not in adapter.facts:
        settings = read_adapter_config(adapter.fetch([ADAPTER_CONFIG]))
        name = settings.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise InputError(f"{adapter.name} names no base. Give that with --model, and the adapter with --adapter.")
        adapter.facts["base"] = [name, settings.get("revision") and str(settings["revision"])]
    name, revision = adapter.facts["base"]
    return name, revision
