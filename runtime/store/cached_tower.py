"""Lets a cached copy see as its source does. One that an earlier release made gains the vision tower."""

import contextlib
from dataclasses import replace

from safetensors import SafetensorError

from orbitquant.errors import InputError
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.lora import ADAPTER_WEIGHTS
from orbitquant.formats.quantized_format import QuantizedCheckpoint, TiledCheckpoint
from orbitquant.runtime.store.cache import extended_copy
from orbitquant.runtime.store.cache_layout import is_own_copy
from orbitquant.runtime.store.disk_space import Write, disk_shortage
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.image_configs import read_image_configs
from orbitquant.runtime.store.opening import open_repositories
from orbitquant.runtime.support.progress import note


def seeing_as(copy: ModelFolder, source: ModelFolder) -> ModelFolder:
    """A cached copy with the tower and the image settings of its source, which has been opened.

    If the copy lacks the tower and cannot gain it, the source's is read in its place.
    """
    if source.tower and not copy.tower:
        with contextlib.suppress(InputError, OSError, SafetensorError):
            extended = _with_stored_tower(copy, source)
            copy = replace(copy, checkpoint=extended.checkpoint, tower=extended.tower)
    tower = copy.tower or source.tower
    return replace(copy, tower=tower, tower_problem=source.tower_problem, image_configs=source.image_configs)


def seeing_alone(copy: ModelFolder) -> ModelFolder:
    """The same for a copy that stands in for its source, which is opened only to fetch a tower from it.

    Weights are downloaded for that only if the user has asked for an update.
    """
    checkpoint = copy.checkpoint
    assert isinstance(checkpoint, QuantizedCheckpoint)
    if copy.architecture.tower_weights is None:
        return copy
    if "tower" in checkpoint.manifest:
        return replace(copy, image_configs=read_image_configs(copy.base, copy.adapter))

    if not copy.base.updates and not _has_source_at_hand(copy, checkpoint):
        cause = f"an earlier release cached {copy.name} without its vision tower, and its source is gone"
        way_out = "Run `orbitquant pull` with the same model and flags, which downloads that again."
        return replace(copy, tower_problem=f"{cause}. {way_out}")
    problem = read_image_configs(copy.base, copy.adapter).problem
    if problem:
        return replace(copy, tower_problem=problem)
    try:
        source = open_repositories(copy.name, copy.base, copy.adapter)
    except InputError as error:
        if copy.base.updates:
            raise
        return replace(copy, tower_problem=f"the cached copy of {copy.name} cannot gain its vision tower: {error}")
    return seeing_as(copy, source)


def _has_source_at_hand(copy: ModelFolder, checkpoint: QuantizedCheckpoint) -> bool:
    if copy.adapter and not copy.adapter.is_at_hand([ADAPTER_WEIGHTS]):
        return False
    return copy.base.is_at_hand(checkpoint.manifest["source"].get("files", {}))


def _with_stored_tower(copy: ModelFolder, source: ModelFolder) -> ModelFolder:
    """Writes the source's tower into the copy, unless that is of an earlier format, is the user's, or has no room."""
    checkpoint = copy.checkpoint
    if not isinstance(checkpoint, TiledCheckpoint) or not is_own_copy(copy.path):
        return copy
    if disk_shortage(source.name, [Write("its vision tower", copy.path, source.tower_bytes, "set ORBITQUANT_CACHE")]):
        return copy

    def write(writer: CheckpointWriter) -> None:
        assert source.tower
        note(f"Adding the vision tower of {source.name} to its cached copy.")
        source.tower.write(writer)
        for name, settings in source.image_configs.as_files().items():
            if name not in checkpoint.manifest["files"]:
                writer.add_config(name, settings)
        source.check_unchanged()

    return extended_copy(copy, {"tower": True}, write)
