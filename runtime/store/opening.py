"""Opens a model's files, and checks every tensor's name, type and shape before any is read."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from orbitquant.errors import InputError
from orbitquant.files import MANIFEST, FileStamp, file_stamp, read_json
from orbitquant.formats.checkpoint import Checkpoint, FloatCheckpoint, Linear, coarse_copy_of
from orbitquant.formats.checksums import has_sha256
from orbitquant.formats.fp8 import Fp8Files
from orbitquant.formats.lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Adapter,
    MergedCheckpoint,
    read_adapter_config,
    untied_head,
)
from orbitquant.formats.manifest import DamagedCheckpoint, read_manifest
from orbitquant.formats.mxfp4 import check_stored_as_configured
from orbitquant.formats.quantized_format import QuantizedCheckpoint, open_quantized
from orbitquant.formats.tensor_files import TensorFiles, transformers_files
from orbitquant.formats.upstream import RELEASE_MANIFEST, UpstreamCheckpoint, open_release
from orbitquant.runtime.families.architecture import MTP_PREFIX, Architecture
from orbitquant.runtime.families.layer_specs import ExpertsSpec
from orbitquant.runtime.network.ngram_table import NgramTable
from orbitquant.runtime.store.companions import IMAGE_CONFIGS, companion_names, find_companions
from orbitquant.runtime.store.descriptions import remembered_description
from orbitquant.runtime.store.embedder_files import read_embedder
from orbitquant.runtime.store.folder import ModelFolder, embedder_repository, fetch_adapter
from orbitquant.runtime.store.image_configs import ImageConfigs, read_image_configs
from orbitquant.runtime.store.other_formats import check_not_gguf, fp8_blocks_or_refusal, quantization_config
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.store.room import Needs, Plan, download_weights
from orbitquant.runtime.store.tower_weights import TowerShards, TowerWeights, tower_adapter

PUBLISHED_DIGESTS = "weights_manifest.json"


def open_repositories(
    name: str, base: Repository, adapter: Repository | None = None, *, is_cached: bool = False, plan: Plan | None = None
) -> ModelFolder:
    """Opens a model with its adapter, if any. The configs are judged before any weight is downloaded.

    `is_cached` says that the folder is our own copy. Nobody edits that, so its weights can run in place, and any
    change to it is damage. `plan` says what an unquantized model is opened for, which must then have room too.
    """
    check_not_gguf(base)
    if "config.json" not in base.files:
        raise InputError(f"{base.name} has no config.json. Name a model's folder.")
    if adapter:
        read_adapter_config(adapter.fetch([ADAPTER_CONFIG]))
    config_path = base.fetch(["config.json"]) / "config.json"
    config_stamp = file_stamp(config_path)
    settings = read_json(config_path)
    with_modules = embedder_repository(base, adapter)
    embedder = read_embedder(with_modules) if with_modules else None
    architecture = remembered_description(settings, embeds=embedder is not None)
    if architecture.is_encoder and adapter:
        raise InputError(f"{base.name} is an encoder, which takes no adapter. Save it after PEFT's merge_and_unload.")
    if is_cached or MANIFEST in base.files:
        checkpoint: Checkpoint = _open_own_format(base, is_cached=is_cached)
    else:
        checkpoint = _open_checkpoint(base, settings, architecture, plan)
    if not architecture.is_assistant and not any(name.startswith(MTP_PREFIX) for name in checkpoint.files.names):
        architecture = architecture.without_draft_head()  # Transformers drops the layer from whatever it saves.
    path = base.fetch([*companion_names(base.files), PUBLISHED_DIGESTS])
    own_head = replace(architecture.embedding, name="lm_head")
    if architecture.tied and _has_own_head(checkpoint, own_head):
        architecture = architecture.with_head(own_head)
    if not architecture.is_encoder:  # Only Transformers knows an encoder's tensors, so they are checked as it loads.
        _check_tensors(architecture, checkpoint)

    image_configs = ImageConfigs()
    if architecture.tower_weights is not None:
        will_be_copied = plan is not None and plan.recipe != "none" and checkpoint.recipe == "none"
        image_configs = read_image_configs(base, adapter, anew=will_be_copied)
    stamps = _stamps(find_companions(path).values()) | checkpoint.files.stamps | {config_path: config_stamp}
    folder = ModelFolder(name, path, settings, architecture, checkpoint, base, stamps=stamps, embedder=embedder)
    if architecture.tower_weights is not None:
        folder = _with_tower(replace(folder, image_configs=image_configs))
    if isinstance(checkpoint, QuantizedCheckpoint) and checkpoint.manifest.get("makes", folder.makes) != folder.makes:
        raise InputError(f"{config_path} describes another kind of model than the weights. Restore it.")
    if folder.makes_songs and not folder.quantized:
        check_published_digests(path, [*checkpoint.files.paths, *folder.companions().values()])
    if adapter:
        return _with_adapter(folder, adapter)
    return folder


def fetch_transformers_files(
    repository: Repository, settings: dict[str, Any], needs: Needs | None = None
) -> list[Path]:
    """The weight files of a repository as Transformers saves it. No others are downloaded."""
    paths = transformers_files(repository.files, settings, lambda name: repository.fetch([name]))
    folder = repository.fetch([])
    download_weights(repository, [path.relative_to(folder).as_posix() for path in paths], needs)
    return paths


def check_published_digests(folder: Path, paths: list[Path]) -> None:
    """Checks files against the SHA-256 digests that YuE2's repositories publish, if the folder has that list."""
    if not (folder / PUBLISHED_DIGESTS).is_file():
        return
    listed = read_json(folder / PUBLISHED_DIGESTS).get("files")
    if not isinstance(listed, dict) or not all(isinstance(entry, dict) for entry in listed.values()):
        raise InputError(f"{folder / PUBLISHED_DIGESTS} lists no files. Download the model again.")
    for path in paths:
        if path.name in listed and not has_sha256(path, listed[path.name].get("sha256")):
            raise InputError(f"{path} does not match its SHA-256 in {PUBLISHED_DIGESTS}. Download it again.")


def _stamps(paths: Iterable[Path]) -> dict[Path, FileStamp | None]:
    return {path: file_stamp(path) for path in paths}


def _open_own_format(base: Repository, *, is_cached: bool) -> QuantizedCheckpoint:
    """Opens a quantized folder of ours. A changed companion file is damage in the cache, and elsewhere an edit."""
    folder = download_weights(base, list(read_manifest(base.fetch([MANIFEST]))["files"]))
    checkpoint = open_quantized(folder, runs_in_place=is_cached)
    changed = checkpoint.changed_companions
    if is_cached:
        # A copy that gains its tower has the image configs a moment before its manifest lists them. It never uses them.
        unlisted = find_companions(folder).keys() - checkpoint.manifest["files"].keys() - set(IMAGE_CONFIGS)
        changed = [*changed, *sorted(unlisted)]
    if changed:
        complaint = f"in {folder}, {' and '.join(changed)} changed after quantizing."
        if is_cached:
            raise DamagedCheckpoint(complaint)
        warnings.warn(complaint, stacklevel=1)
    return checkpoint


def _open_checkpoint(
    base: Repository, settings: dict[str, Any], architecture: Architecture, plan: Plan | None
) -> Checkpoint:
    """Opens weights that another program wrote: unquantized ones, FP8, or those of PyPI's orbitquant."""
    quantization = quantization_config(settings)
    if not quantization and RELEASE_MANIFEST in base.files:
        weights = [name for name in base.files if name.endswith(".safetensors")]  # They can have any name.
        return open_release(download_weights(base, [RELEASE_MANIFEST, *weights]), architecture.linears())

    is_upstream = quantization.get("quant_method") == "orbitquant"
    fp8_blocks = fp8_blocks_or_refusal(base, settings) if quantization and not is_upstream else None
    needs = None
    if plan and not is_upstream and not architecture.is_encoder:
        needs = Needs(architecture, plan)
    paths = fetch_transformers_files(base, settings, needs)
    if fp8_blocks:
        files: TensorFiles = Fp8Files(paths, architecture.canonical_name, fp8_blocks)
    else:
        files = TensorFiles(paths, architecture.canonical_name)
    if architecture.tied:  # Of two tied tensors, some programs save only the head.
        files.rename_if_absent(f"{architecture.embedding.name}.weight", "lm_head.weight")
    _split_fused_experts(files, architecture)
    if is_upstream:
        return UpstreamCheckpoint(files, quantization)
    return FloatCheckpoint(files)


def _split_fused_experts(files: TensorFiles, architecture: Architecture) -> None:
    """Gives each expert's matrices their own names, if the checkpoint stores all experts in one tensor."""
    for layer in architecture.stored_layers:
        experts = layer.experts
        if experts is None:
            continue
        ups = [mlp.up for mlp in experts.mlps]
        downs = [mlp.down for mlp in experts.mlps]
        transposed = _are_transposed(files, experts)
        for fused_name, projections in zip(experts.fused, (ups, downs), strict=True):
            check_stored_as_configured(files, fused_name, in_mxfp4=projections[0].is_mxfp4)
            if fused_name not in files:
                continue
            parts = [[f"{linear.name}.weight" for linear in projection.linears] for projection in projections]
            first = projections[0].linears[0]
            shape = (first.outputs, first.inputs)
            files.split(fused_name, parts, shape, transposed=transposed, interleaved=experts.interleaved)


def _are_transposed(files: TensorFiles, experts: ExpertsSpec) -> bool:
    """Whether a layer's stacks are [experts, inputs, outputs]. One of the two may be square, but never both."""
    if experts.interleaved:
        return True
    if not experts.may_be_transposed or not all(name in files for name in experts.fused):
        return False
    up = experts.mlps[0].up.linears[0]
    shapes = [files.header(name).shape[1:] for name in experts.fused]
    return shapes == [(up.inputs, 2 * up.outputs), (up.outputs, up.inputs)]


def _with_tower(folder: ModelFolder) -> ModelFolder:
    """Adds the vision tower that the config describes, or else the reason why there is none. Text works without."""
    checkpoint = folder.checkpoint
    way_out = "Quantize it again from the unquantized model."
    if isinstance(checkpoint, QuantizedCheckpoint):
        if checkpoint.tower_digests:
            return replace(folder, tower=TowerWeights(TowerShards(folder.path, checkpoint.tower_digests)))
        problem = f"an earlier release quantized {folder.name} without its vision tower. {way_out}"
        if "tower" in checkpoint.manifest:
            problem = (
                f"the model was quantized without a vision tower, since {checkpoint.manifest.get('tower_problem')}"
            )
        return replace(folder, tower_problem=problem)
    if folder.quantized:
        return replace(
            folder, tower_problem=f"the vision tower of {folder.name} is in a format that is not read. {way_out}"
        )
    try:
        tower = TowerWeights(checkpoint)
    except InputError as error:
        return replace(folder, tower_problem=str(error))
    if not tower.names:
        return replace(folder, tower_problem=f"{folder.name} lacks its vision tower's tensors. Use the whole model.")
    return replace(folder, tower=tower)


def _has_own_head(checkpoint: Checkpoint, head: Linear) -> bool:
    """Whether a quantized checkpoint has a head apart from its embedding, although its config ties the two.

    PyPI's orbitquant can quantize them apart, and an adapter can change one of them.
    """
    is_ours = isinstance(checkpoint, QuantizedCheckpoint)
    return checkpoint.is_quantized(head) or (is_ours and "lm_head.weight" in checkpoint.files)


def _with_adapter(folder: ModelFolder, repository: Repository) -> ModelFolder:
    if folder.quantized:
        raise InputError(f"{folder.base.name} is quantized, so no adapter can be merged in. Use the unquantized model.")
    architecture = folder.architecture
    path = fetch_adapter(repository)
    stamps = _stamps([path / ADAPTER_CONFIG, path / ADAPTER_WEIGHTS, *find_companions(path).values()])
    adapter = Adapter(path, architecture.canonical_name, architecture.ignored_tensors)
    changes_tower = folder.has_tower and bool(tower_adapter(path, architecture.canonical_name).parts)
    if not adapter.parts and not changes_tower:
        raise InputError(f"{adapter.path} changes no module of the text model. Use another adapter.")
    if folder.tower and changes_tower:
        try:
            folder = replace(folder, tower=folder.tower.with_adapter(path, architecture))
        except InputError as error:
            if not adapter.parts:
                raise
            folder = replace(folder, tower=None, tower_problem=str(error))  # Text does not depend on that part.
    tied_to = architecture.embedding if architecture.tied else None
    own_head = untied_head(adapter, tied_to) if tied_to else None
    if own_head:
        architecture = architecture.with_head(own_head)
    merged = MergedCheckpoint(folder.checkpoint, adapter, tied_to)
    merged.check(list(architecture.linears()), architecture.shapes())
    return replace(
        folder, architecture=architecture, checkpoint=merged, adapter=repository, stamps={**stamps, **folder.stamps}
    )


def _check_tensors(architecture: Architecture, checkpoint: Checkpoint) -> None:
    """Raises InputError unless the checkpoint has every tensor that the architecture needs, and no unknown one."""
    files = checkpoint.files
    unmerged = sorted(name for name in files.names if ".lora_" in name)
    if unmerged:
        raise InputError(
            f"{files.paths[0].parent} holds a model with unmerged LoRA layers, such as {unmerged[0]}. "
            "Save it after PEFT's merge_and_unload, or save only the adapter."
        )
    used = {name for linear in architecture.linears() for name in checkpoint.require(linear)}
    coarse_head = coarse_copy_of(architecture.head.linears[0])
    if checkpoint.is_quantized(coarse_head):
        used.update(checkpoint.require(coarse_head))
    used |= {files.require(name, shape) for name, shape in architecture.shapes().items()}
    used |= {name for table in architecture.ngram_tables for name in NgramTable(table, checkpoint).tensor_names}
    reads_head = not re.fullmatch(architecture.ignored_tensors, "lm_head.weight")
    if architecture.tied and reads_head and "lm_head.weight" in files:
        if not torch.equal(files["lm_head.weight"], checkpoint.weight(architecture.embedding).data):
            raise InputError(
                "lm_head.weight differs from the embedding it is tied to. Set tie_word_embeddings to false."
            )
        used.add("lm_head.weight")
    unknown = sorted(name for name in files.names - used if not re.fullmatch(architecture.ignored_tensors, name))
    if unknown:
        raise InputError(
            f"{files.paths[0].parent} holds {len(unknown)} tensor(s) that its config does not explain, "
            f"such as {unknown[0]}. Use the checkpoint with its own config."
        )
