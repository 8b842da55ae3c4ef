"""Checks that one model can draft another's tokens."""

from orbitquant.errors import InputError
from orbitquant.notes import remembered_sha256
from orbitquant.runtime.families.gemma4_assistant import assistant_misfit
from orbitquant.runtime.store.companions import VOCABULARY_FILES
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer


def check_draft(draft: ModelFolder, target: ModelFolder, missing_kernels: list[str]) -> None:
    """Refuses a draft model that makes songs, that would fall back to torch, or that was made for another model."""
    if draft.makes_songs:
        raise InputError(f"the draft model {draft.name} makes songs. Choose a text model.")
    if draft.architecture.ngram_tables:
        raise InputError(f"the draft model {draft.name} is too slow to help: it has n-gram embeddings. Choose another.")
    if missing_kernels:
        raise InputError(f"the draft model {draft.name} is too slow to help: {missing_kernels[0]}. Choose another.")
    if draft.architecture.is_assistant:
        misfit = assistant_misfit(draft.architecture, target.architecture)
        if misfit:
            raise InputError(f"the assistant {draft.name} does not fit {target.name}: {misfit}. Use the model's own.")
        return
    difference = _vocabulary_difference(draft, target)
    if difference:
        raise InputError(
            f"the draft model {draft.name} has another vocabulary than {target.name}: {difference}. "
            "Choose a smaller model of the same family."
        )


def _vocabulary_difference(draft: ModelFolder, target: ModelFolder) -> str | None:
    """How the vocabularies differ, if they do. The heads may differ by rows that no token has, as Qwen2.5's do."""
    draft_rows = draft.architecture.vocabulary
    target_rows = target.architecture.vocabulary
    if draft_rows == target_rows and _digests(draft) == _digests(target):
        return None
    draft_tokenizer = Tokenizer.find(draft.companions())
    target_tokenizer = Tokenizer.find(target.companions())
    if draft_tokenizer is None or target_tokenizer is None:
        if draft_rows != target_rows:
            return f"{draft_rows} ids against {target_rows}"
        return "only one of them has a tokenizer"
    differing = draft_tokenizer.inner.get_vocab().items() ^ target_tokenizer.inner.get_vocab().items()
    if differing:
        return f"they differ first at the id {min(token for _, token in differing)}"
    if draft_rows < min(target_tokenizer.size, target_rows):
        return f"it has {draft_rows} ids for {target_tokenizer.size} tokens"
    return None


def _digests(folder: ModelFolder) -> dict[str, str]:
    return {name: remembered_sha256(path) for name, path in folder.companions().items() if name in VOCABULARY_FILES}
