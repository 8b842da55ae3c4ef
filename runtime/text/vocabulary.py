"""Loads a folder's tokenizer through Transformers."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.notes import code_digest, remembered, remembered_sha256

_PROBE = "Why is the sky blue?\nIt is."


def load_tokenizer(files: Mapping[str, Path]) -> Any:
    """Transformers' tokenizer for a model's companion files, which may lie in several folders."""
    import transformers

    folder = next(path.parent for name, path in files.items() if name.startswith(("tokenizer", "vocab")))
    try:
        if all(path.parent == folder for path in files.values()):
            # AutoTokenizer imports the model's config class, which takes as long as importing torch.
            key = {name: remembered_sha256(path) for name, path in files.items()}
            name = remembered("tokenizers", key, [code_digest(), transformers.__version__], lambda: _class_name(folder))
            return _load(name, folder)
        with tempfile.TemporaryDirectory() as joined:
            for name, path in files.items():
                Path(joined, name).symlink_to(path)
            return _load(_class_name(Path(joined)), Path(joined))
    except Exception as error:  # Each tokenizer library has errors of its own.
        raise InputError(f"the tokenizer in {folder} does not load ({one_line(error)}). Replace it.") from error


def _load(class_name: str, folder: Path) -> Any:
    import transformers

    return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)


def _class_name(folder: Path) -> str:
    """The class that AutoTokenizer picks, unless it garbles text that tokenizer.json, taken as it is, keeps.

    A class such as LlamaTokenizer rebuilds the pipeline that it expects, whatever the file describes.
    """
    declared = _load("AutoTokenizer", folder)
    is_plain = not _keeps_text(declared) and (folder / "tokenizer.json").is_file()
    return (
        "TokenizersBackend" if is_plain and _keeps_text(_load("TokenizersBackend", folder)) else type(declared).__name__
    )


def _keeps_text(tokenizer: Any) -> bool:
    try:
        ids = tokenizer.encode(_PROBE, add_special_tokens=False)
    except Exception:  # noqa: BLE001 (that is the type which `tokenizers` raises)
        return False
    return bool(tokenizer.decode(ids, clean_up_tokenization_spaces=False) == _PROBE)
