"""Gives a cached copy the MTP layer that an earlier release left unread. store/cached_tower.py adds a tower."""

import warnings
from dataclasses import replace

from safetensors import SafetensorError

from orbitquant.errors import InputError, one_line
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.quantized_format import TiledCheckpoint
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.store.cache import extended_copy
from orbitquant.runtime.store.cache_layout import is_own_copy
from orbitquant.runtime.store.descriptions import remembered_description
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.opening import open_repositories
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.progress import note


def with_draft_head(copy: ModelFolder, opened: ModelFolder, options: LoadOptions) -> ModelFolder:
    """A cached copy with its source's MTP layer, if it lacks that and the source is on this machine.

    `opened` is the source, or the copy itself if that stands in for it. A copy that cannot gain the layer runs without.
    """
    checkpoint = copy.checkpoint
    # A manifest with this key has been written with the layer in mind. What lies behind a link is the user's.
    if not isinstance(checkpoint, TiledCheckpoint) or "draft_head" in checkpoint.manifest or not is_own_copy(copy.path):
        return copy
    if remembered_description(copy.settings).draft_head is None:
        return copy
    if opened.stands_in and not opened.base.is_at_hand(checkpoint.manifest["source"].get("files", {})):
        return copy
    try:
        source = open_repositories(opened.name, opened.base, opened.adapter) if opened.stands_in else opened
        extended = _extended(copy, QuantizeJob(source, checkpoint.recipe, "none", options))
    except (InputError, OSError, SafetensorError) as error:
        warnings.warn(f"the cached copy {copy.path.name} runs without an MTP layer: {one_line(error)}", stacklevel=1)
        return copy
    return replace(copy, architecture=extended.architecture, checkpoint=extended.checkpoint)


def _extended(copy: ModelFolder, job: QuantizeJob) -> ModelFolder:
    has_head = job.source.architecture.draft_head is not None

    def write(writer: CheckpointWriter) -> None:
        if has_head:
            note(f"Adding the MTP layer of {job.source.name} to its cached copy.")
            job.write_draft_head(writer)

    return extended_copy(copy, {"draft_head": has_head}, write)
