"""Whether a model's files, and those of its source, are the ones that its manifest lists."""

from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import sha256
from orbitquant.formats.quantized_format import QuantizedCheckpoint
from orbitquant.runtime.store.folder import ModelFolder, adapter_digests
from orbitquant.runtime.store.sources import open_folder


class MissingSource(InputError):
    """The source that a manifest names cannot be opened."""


def changed_files(folder: ModelFolder) -> list[str]:
    """A complaint for each file that lacks its listed SHA-256, which is always computed anew."""
    listed = _manifest(folder).get("files", {})
    changed = (name for name, digest in listed.items() if sha256(folder.path / name) != digest)
    return [f"{name} is missing or not what the manifest lists." for name in changed]


def open_source(folder: ModelFolder, against: str | None) -> ModelFolder:
    """The unquantized model to compare with: the named one, or else the manifest's at its commit, with its adapter."""
    manifest = _manifest(folder)
    if against is None and not manifest:
        source = folder
    else:
        source = _open_named_source(folder, against)
    if source.quantized:
        raise InputError(f"{source.name} is quantized. Name its unquantized source with --against.")
    ours = folder.architecture
    theirs = source.architecture if ours.draft_head else source.architecture.without_draft_head()
    own_linears = {linear for linear in ours.linears() if linear.name != "lm_head"}  # The source's may be tied.
    has_same_shapes = ours.shapes() == theirs.shapes() and ours.ngram_tables == theirs.ngram_tables
    if not has_same_shapes or not own_linears <= set(theirs.linears()):
        raise InputError(f"{source.name} has other tensors than {folder.name}. Name the true source with --against.")
    return source


def _open_named_source(folder: ModelFolder, against: str | None) -> ModelFolder:
    manifest = _manifest(folder)
    adapter = manifest.get("adapter", {}).get("name")
    if against is None:
        name = str(manifest["source"].get("name"))
        revision = manifest["source"].get("revision")
    else:
        name = against
        revision = None
    try:
        source = open_folder(name, revision)
        if adapter and not source.adapter:
            source = open_folder(name, revision, adapter)
    except InputError as error:
        if against is not None:
            raise InputError(f"the source does not open: {error} Name it with --against.") from None
        raise MissingSource(
            f"all {len(manifest['files'])} files of {folder.name} match its manifest, but nothing was measured, "
            f"since its source does not open: {error} Name it with --against."
        ) from None
    return source


def source_differences(folder: ModelFolder, source: ModelFolder) -> list[str]:
    """A complaint if the source's weights, config or adapter are not those that the model was made from."""
    manifest = _manifest(folder)
    if not manifest:
        return []
    weights = {source.digests[path.name] for path in source.checkpoint.files.paths}
    adapter = adapter_digests(source.adapter) if source.adapter else {}
    same = {
        "weights": weights == set(manifest["source"].get("files", {}).values()),
        "config.json": source.digests["config.json"] == manifest["files"].get("config.json"),
        "adapter": adapter == manifest.get("adapter", {}).get("files", {}),
    }
    differing = [part for part, is_same in same.items() if not is_same]
    if not differing:
        return []
    cause = f"the hashes of its {' and '.join(differing)} differ"
    return [f"{source.name} is not the source that the manifest lists, {manifest['source'].get('name')}: {cause}."]


def _manifest(folder: ModelFolder) -> dict[str, Any]:
    return folder.checkpoint.manifest if isinstance(folder.checkpoint, QuantizedCheckpoint) else {}
