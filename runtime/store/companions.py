"""The files that a model needs besides its weights: configs, the tokenizer, chat templates and an embedder's modules.

None of them is code or a pickle.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

File = TypeVar("File")

TEMPLATE_FOLDER = "additional_chat_templates"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model", "vocab.txt")
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_CONFIGS = (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)
# The files of sentence-transformers.
MODULES = "modules.json"
EMBEDDER_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODULE_FOLDER = r"\d+_(Pooling|Dense|Normalize)"

_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    PROCESSOR_CONFIG,
)
_SONG_VOCABULARY = "qwen.tiktoken"
# Named chat templates, and the versions of tokenizer.json that tokenizer_config.json can list.
_FREELY_NAMED = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja|tokenizer\.\d[\w.]*\.json")
_MODULE_FILE = re.compile(rf"{MODULE_FOLDER}/(config\.json|model\.safetensors)")


def is_tokenizer_file(name: str) -> bool:
    """Whether Transformers reads a tokenizer or a chat template from the file at this relative path."""
    return name in _TOKENIZER_FILES or _FREELY_NAMED.fullmatch(name) is not None


def _is_embedder_file(name: str) -> bool:
    return name in (MODULES, EMBEDDER_CONFIG, TRANSFORMER_CONFIG) or _MODULE_FILE.fullmatch(name) is not None


def _is_companion(name: str) -> bool:
    return name in (*_CONFIG_FILES, _SONG_VOCABULARY) or is_tokenizer_file(name) or _is_embedder_file(name)


def companion_names(names: Iterable[str]) -> list[str]:
    """The companion files among a repository's relative paths, sorted, but for the one that only images need."""
    return sorted(filter(_is_companion, names))


def find_companions(folder: Path) -> dict[str, Path]:
    """The companion files that a folder holds, by relative path."""
    paths = [*folder.glob("*"), *folder.glob(f"{TEMPLATE_FOLDER}/*"), *folder.glob("[0-9]*_*/*")]
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return {name: folder / name for name in sorted(names) if _is_companion(name) or name == PREPROCESSOR_CONFIG}


def deciding_names(names: Iterable[str]) -> list[str]:
    """The companion files that can change what a model does with text: all but those that another takes precedence over."""
    companions = companion_names(names)
    unread: list[str] = []
    if "tokenizer.json" in companions:
        unread += ["tekken.json", "tiktoken.model", "vocab.txt"]
    if "chat_template.jinja" in companions or "chat_template.json" in companions:
        unread.append(PROCESSOR_CONFIG)
    return [name for name in companions if name not in unread]


def comes_with_adapter(name: str) -> bool:
    """Whether an adapter's file of this name takes the place of its base's."""
    return name in ("generation_config.json", PREPROCESSOR_CONFIG) or is_tokenizer_file(name) or _is_embedder_file(name)


def with_adapter_companions(base: Mapping[str, File], adapter: Mapping[str, File]) -> dict[str, File]:
    """A base's companion files, in which an adapter's take their place, since it was trained with them."""
    kept = dict(base)
    if adapter.keys() & VOCABULARY_FILES:
        kept = {name: file for name, file in kept.items() if not is_tokenizer_file(name)}
    if MODULES in adapter:
        kept = {name: file for name, file in kept.items() if not _is_embedder_file(name)}
    return kept | dict(adapter)
