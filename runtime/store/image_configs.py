"""The settings with which a model's images are prepared, from its preprocessor's and its processor's configs.

No weight depends on them. So they are no part of a cached copy's key, and a copy runs with those of its source.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import read_json, write_json
from orbitquant.runtime.store.companions import IMAGE_CONFIGS, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from orbitquant.runtime.store.repository import Repository

_NESTED_KEY = "image_processor"  # Transformers 5 saves both configs in the processor's file.


@dataclass(frozen=True)
class ImageConfigs:
    """What Transformers would give a model's image processor, and the whole processor around that."""

    image_processor: dict[str, Any] | None = None
    processor: dict[str, Any] = field(default_factory=dict)  # Without the above, and without any chat template.
    problem: str | None = None  # Why the files could not be read, and the way out. Text works all the same.

    def as_files(self) -> Mapping[str, dict[str, Any]]:
        """The content of the files that would hold these settings, by name."""
        contents = {PREPROCESSOR_CONFIG: self.image_processor, PROCESSOR_CONFIG: self.processor}
        return {name: content for name, content in contents.items() if content}


def read_image_configs(base: Repository, adapter: Repository | None, *, anew: bool = False) -> ImageConfigs:
    """A model's settings. An adapter's take the place of its base's, since it was trained with them.

    With `anew`, the files are fetched even if their settings are remembered.
    """
    configs = _remembered_configs(base, anew)
    if adapter is None:
        return configs
    own = _remembered_configs(adapter, anew)
    return ImageConfigs(
        configs.image_processor if own.image_processor is None else own.image_processor,
        own.processor or configs.processor,
        own.problem or configs.problem,
    )


def restore_image_configs(folder: Path, wanted: ImageConfigs) -> None:
    """Puts these settings into a new folder, unless its files give them already.

    They may not, if some of the files are an adapter's and others its base's.
    """
    if wanted.problem or wanted.image_processor is None or _read_folder(folder) == wanted:
        return
    path = folder / PROCESSOR_CONFIG
    earlier = read_json(path) if path.is_file() else {}
    write_json(path, earlier | wanted.processor | {_NESTED_KEY: wanted.image_processor})


def _remembered_configs(repository: Repository, anew: bool) -> ImageConfigs:
    """A repository's settings. They are kept among its facts, so a pinned commit needs neither the files nor the hub.

    A failed download is kept too, or every start without a network would wait for it.
    """
    if anew or repository.updates or "images" not in repository.facts:
        fetched = _fetch_configs(repository)
        if not fetched.problem or "images" not in repository.facts:
            repository.facts["images"] = asdict(fetched)
    return ImageConfigs(**repository.facts["images"])


def _fetch_configs(repository: Repository) -> ImageConfigs:
    try:
        folder = repository.fetch(IMAGE_CONFIGS)
    except InputError:
        cause = f"the Hugging Face hub did not supply the settings for the images of {repository.name}"
        return ImageConfigs(problem=f"{cause}. Check the connection, and run `orbitquant pull` for the model.")
    try:
        return _read_folder(folder)
    except InputError as error:
        return ImageConfigs(problem=str(error))


def _read_folder(folder: Path) -> ImageConfigs:
    processor = read_json(folder / PROCESSOR_CONFIG) if (folder / PROCESSOR_CONFIG).is_file() else {}
    processor.pop("chat_template", None)
    image_processor = processor.pop(_NESTED_KEY, None)
    if image_processor is None and (folder / PREPROCESSOR_CONFIG).is_file():
        image_processor = read_json(folder / PREPROCESSOR_CONFIG)
    if not isinstance(image_processor, dict | None):
        raise InputError(f"in {folder / PROCESSOR_CONFIG}, {_NESTED_KEY} must be an object. Correct it.")
    return ImageConfigs(image_processor, processor)
