"""`orbitquant pull`, `list`, `rm` and `cache`"""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orbitquant.errors import InputError
from orbitquant.files import cache_folder
from orbitquant.runtime.cli.flags import AsJson, load_flags, with_flags
from orbitquant.runtime.cli.output import note, print_json, print_table
from orbitquant.runtime.engine.disk.layout import prompts_folder
from orbitquant.runtime.store import catalog
from orbitquant.runtime.store.stored_prompts import StoredPrompts, remove_prompts, stored_prompts
from orbitquant.runtime.store.upkeep import tidy_cache
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.progress import readable_size

Name = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, or a folder.")]


@with_flags(options=load_flags)
def pull(options: LoadOptions, model: Name) -> None:
    """Download or update a model and quantize it, so that it starts quickly and offline."""
    from orbitquant.runtime.load import load_model

    with load_model(model, options, update=True) as loaded:
        entry = loaded.entry
        if entry and entry.commit:
            note(f"{loaded.name} is ready, at commit {entry.commit[:12]}.")
        else:
            note(f"{loaded.name} is ready.")


def list_models(as_json: AsJson = False) -> None:
    """Show the cached models and their sizes."""
    tidy_cache()
    entries = catalog.entries()
    total = catalog.size_bytes({entry.folder for entry in entries})
    if as_json:
        models = [
            asdict(entry) | {"bytes": _copy_bytes(entry), "source_bytes": _source_bytes(entry)} for entry in entries
        ]
        print_json({"cache": str(cache_folder()), "bytes": total, "models": models})
    elif not entries:
        note(f"{cache_folder()} holds no models. `orbitquant pull MODEL` adds one.")
    else:
        columns = "model", "commit", "recipe", "calibration", "size", "download"
        print_table(f"{readable_size(total)} in {cache_folder()}", columns, map(_table_row, entries))
    if not as_json and stored_prompts():
        note("Prompts are stored there too. `orbitquant cache` shows them.")


def remove_model(model: Name) -> None:
    """Delete what the cache holds for a model, its prompts included. A folder of your own is never touched."""
    tidy_cache()
    removed, freed = catalog.remove(model)
    freed += remove_prompts(entry.name for entry in removed)
    note(f"Removed {model} from the cache, which freed {readable_size(freed)}.")
    download = max(map(_source_bytes, removed))
    if download:
        note(f"Its download of {readable_size(download)} stays for other programs; `hf cache rm` deletes that.")


def show_prompts(
    model: Annotated[str | None, Argument(metavar="MODEL", help="With --clear: only this model's.")] = None,
    clear: Annotated[bool, Option("--clear", help="Delete the prompts.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or delete the prompts that --disk-cache has kept."""
    if model is not None and not clear:
        raise InputError("a model is named only to delete its prompts. Add --clear, or leave it out.")
    if clear:
        _clear_prompts(model)
    stored = stored_prompts()
    total = sum(each.bytes for each in stored)
    if as_json:
        print_json({"cache": str(prompts_folder()), "bytes": total, "models": list(map(asdict, stored))})
    elif stored:
        title = f"{readable_size(total)} of prompts in {prompts_folder()}"
        print_table(title, ("model", "files", "size", "last used"), map(_prompts_row, stored))
    elif not clear:
        note(f"{prompts_folder()} holds no prompts. They are kept only with --disk-cache GB.")


def _clear_prompts(model: str | None) -> None:
    freed = remove_prompts(None if model is None else [model])
    if model is not None and not freed:
        raise InputError(f"no prompts are stored for {model}. `orbitquant cache` shows the names.")
    note(f"Deleted {readable_size(freed)} of prompts.")


def _prompts_row(stored: StoredPrompts) -> tuple[object, ...]:
    last_used = datetime.fromtimestamp(stored.last_used_s)
    return stored.model, stored.files, readable_size(stored.bytes), f"{last_used:%Y-%m-%d %H:%M}"


def _table_row(entry: catalog.Entry) -> tuple[str | None, ...]:
    name = entry.name
    if entry.adapter not in (None, entry.name):
        name += f" + {entry.adapter}"
    if entry.unfinished:
        name += " (unfinished)"
    commit = entry.commit[:7] if entry.commit else None
    sizes = [readable_size(size) if size else None for size in (_copy_bytes(entry), _source_bytes(entry))]
    return name, commit, entry.recipe, entry.calibration, *sizes


def _copy_bytes(entry: catalog.Entry) -> int:
    return catalog.size_bytes([entry.folder])


def _source_bytes(entry: catalog.Entry) -> int:
    return catalog.size_bytes([Path(entry.source)]) if entry.source else 0
