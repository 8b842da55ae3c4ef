"""Loads a folder's tokenizer and chat templates through Transformers, and corrects where that differs from the model."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from orbitquant.errors import InputError, one_line
from orbitquant.files import read_json
from orbitquant.notes import remembered, remembered_sha256
from orbitquant.runtime.store.companions import VOCABULARY_FILES

_PLAIN_PROBE = "Why is the sky blue?\nIt is."
# Pipelines differ in where they split digits, spaces, capitals, quotes and combining marks.
_SPLITTING_PROBE = "It's 1234567 o'CLOCK:\n\n1.  2 'The' helloWorld a/b;\r\n\tq\u0301 हिन्दी 你好"
# The files that may hold a template under the key `chat_template`, for a folder that has no chat_template.jinja.
_TEMPLATE_CONFIGS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
# Early versions of tekken.json leave their special tokens out. These are in the order of their ids.
_EARLY_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class _Loader(TypedDict):
    """How to load a folder's tokenizer with Transformers."""

    class_name: str
    fix_mistral_regex: bool


def load_tokenizer(files: Mapping[str, Path]) -> Any:
    """Transformers' tokenizer for a model's companion files, which are named by relative path."""
    vocabulary = next(files[name] for name in VOCABULARY_FILES if name in files)
    try:
        tokenizer = _load_tekken(vocabulary) if _has_only_tekken(files) else _load_files(files, vocabulary.parent)
    except Exception as error:  # Each tokenizer library has errors of its own.
        raise InputError(
            f"the tokenizer in {vocabulary.parent} does not load ({one_line(error)}). Replace it."
        ) from error
    tokenizer.chat_template = _chat_templates(tokenizer.chat_template, files)
    return tokenizer


def needs_bos(files: Mapping[str, Path]) -> bool:
    """Whether the model needs a BOS before any text, although its tokenizer may add none.

    Gemma 4's instruct models leave it to the chat template, and tekken.json to Mistral's own library.
    """
    return _model_type(files).startswith("gemma") or _has_only_tekken(files)


def _has_only_tekken(files: Mapping[str, Path]) -> bool:
    return files.keys() & VOCABULARY_FILES == {"tekken.json"}


def _model_type(files: Mapping[str, Path]) -> str:
    return str(read_json(files["config.json"]).get("model_type")) if "config.json" in files else ""


def _load_tekken(path: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    described = json.loads(path.read_bytes())
    if described.get("special_tokens") is None:
        specials = enumerate(_EARLY_TEKKEN_SPECIALS)
        described["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in specials]
    with tempfile.TemporaryDirectory() as folder:
        completed = Path(folder, path.name)
        completed.write_text(json.dumps(described), encoding="utf-8")
        return convert_tekken_tokenizer(str(completed), chat_template="")


def _load_files(files: Mapping[str, Path], folder: Path) -> Any:
    import transformers

    if all(path == folder / name for name, path in files.items()):
        # AutoTokenizer imports the model's config class, which takes as long as importing torch.
        key = {name: remembered_sha256(path) for name, path in files.items()}
        state = [remembered_sha256(Path(__file__)), transformers.__version__]
        return _load(folder, **remembered("tokenizers", key, state, lambda: _choose_loader(folder, files)))
    with tempfile.TemporaryDirectory() as joined:  # An adapter's files lie apart from its base's.
        for name, path in files.items():
            Path(joined, name).parent.mkdir(exist_ok=True)
            Path(joined, name).symlink_to(path)
        return _load(Path(joined), **_choose_loader(Path(joined), files))


def _load(folder: Path, class_name: str, fix_mistral_regex: bool = False, **options: Any) -> Any:
    import transformers

    tokenizer_class = getattr(transformers, class_name)
    return tokenizer_class.from_pretrained(
        folder, trust_remote_code=False, fix_mistral_regex=fix_mistral_regex, **options
    )


def _choose_loader(folder: Path, files: Mapping[str, Path]) -> _Loader:
    """The class that AutoTokenizer picks, unless that is known or seen to tokenize otherwise than the model's own.

    A class such as GPT2Tokenizer rebuilds the pipeline that it expects, whatever tokenizer.json describes.
    """
    tokenizer = _load(folder, "AutoTokenizer", mistral_format=False)
    class_name = type(tokenizer).__name__
    if _model_type(files).startswith(("qwen3_5", "qwen4")) and class_name in ("Qwen2Tokenizer", "Qwen3_5Tokenizer"):
        # These folders name Qwen2's class, which splits a letter from its combining marks.
        return _Loader(class_name="Qwen3_5Tokenizer", fix_mistral_regex=False)

    if class_name != "TokenizersBackend" and "tokenizer.json" in files:
        described = _load(folder, "TokenizersBackend")
        splits_otherwise = _is_byte_level(described) and _probe_ids(described) != _probe_ids(tokenizer)
        if _keeps_text(described) and (splits_otherwise or not _keeps_text(tokenizer)):
            tokenizer = described
    # Transformers applies its fix to any large vocabulary in an old Mistral folder, but it is right only for Tekken's.
    is_like_tekken = _is_byte_level(tokenizer) and tokenizer.bos_token in ("<s>", None)
    return _Loader(class_name=type(tokenizer).__name__, fix_mistral_regex=is_like_tekken)


def _is_byte_level(tokenizer: Any) -> bool:
    from tokenizers.decoders import ByteLevel

    return hasattr(tokenizer, "backend_tokenizer") and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)


def _probe_ids(tokenizer: Any, text: str = _SPLITTING_PROBE) -> list[int]:
    try:
        return list(tokenizer.encode(text, add_special_tokens=False))
    except Exception:  # noqa: BLE001 (that is the type which `tokenizers` raises)
        return []


def _keeps_text(tokenizer: Any) -> bool:
    ids = _probe_ids(tokenizer, _PLAIN_PROBE)
    return bool(tokenizer.decode(ids, clean_up_tokenization_spaces=False) == _PLAIN_PROBE)


def _chat_templates(loaded: object, files: Mapping[str, Path]) -> str | dict[str, str] | None:
    """The template, or several by name, from those that the tokenizer has loaded and those that it overlooks.

    It reads none of a processor's files, and forgets its config's template as soon as there is an additional one.
    """
    templates = _by_name(loaded, "the tokenizer")
    for name, path in files.items():
        if name.endswith(".jinja"):
            try:
                source = path.read_text(encoding="utf-8-sig")  # A byte order mark would become part of each prompt.
            except (OSError, UnicodeDecodeError) as error:
                raise InputError(f"cannot read {path} ({one_line(error)}). Save it as UTF-8.") from None
            template_name = "default" if name == "chat_template.jinja" else Path(name).stem
            templates |= _by_name({template_name: source}, path)
    for name in _TEMPLATE_CONFIGS:
        if "default" not in templates and name in files:
            templates = _by_name(read_json(files[name]).get("chat_template"), files[name]) | templates

    if not templates:
        return None
    templates.setdefault("default", templates.get("tool_use") or next(iter(templates.values())))
    return templates if len(templates) > 1 else templates["default"]


def _by_name(given: Any, origin: object) -> dict[str, str]:
    """Templates by name, from a single one, a mapping, or a list of named ones. Empty ones are left out."""
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    templates = given if isinstance(given, dict) else {"default": given or ""}
    if not all(isinstance(source, str) for source in templates.values()):
        raise InputError(f"the chat_template of {origin} must be a string, or a list of named ones. Correct it.")
    return {name: source for name, source in templates.items() if source.strip()}
