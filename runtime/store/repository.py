"""Where the files of a model or an adapter lie: in a local folder, or in one commit on the Hugging Face hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.notes import digest_of, note_path, read_note, write_note
from orbitquant.runtime.store.originals import CARD, Original, gguf_refusal, original_in_card, original_of_gguf

HUB_TIMEOUT_S = 10
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A GGUF file within a repository, or a repository with the tag of a quantization, as llama.cpp and Ollama spell them.
_GGUF_ON_THE_HUB = re.compile(r"(?:hf\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)[:/].+")
_ASKING_THREADS = 8


class Repository:
    """The files of a model or an adapter. This class is a local folder, and its subclass a commit on the hub."""

    commit: str | None = None
    updates: bool = False  # The user has asked for the hub's latest, so whatever is missing may be downloaded.

    def __init__(self, name: str, files: Iterable[str]) -> None:
        self.name = name  # A hub id, or an absolute path.
        self.files = sorted(files)
        self.facts: dict[str, Any] = {}  # What has been read from its files, and is remembered with a hub's commit.

    def fetch(self, names: Iterable[str]) -> Path:
        """Downloads these files if need be, and returns the folder. A name that the repository lacks is skipped."""
        return Path(self.name)

    def is_at_hand(self, names: Iterable[str]) -> bool:
        """Whether all these files are on this machine."""
        folder = self.fetch([])
        return all((folder / name).is_file() for name in names)

    def missing_sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The size in bytes of each of these files that `fetch` would have to download."""
        return {}

    def original(self) -> Original | None:
        """The model that its card names as its source, if it has a card that can be read."""
        try:
            return original_in_card(self.fetch([CARD]), self.name)
        except InputError:
            return None

    def pin(self) -> None:
        """Makes the repository's name mean this commit from now on. Call it once the commit has proved to work."""


class HubRepository(Repository):
    """A commit on the hub. The hub is asked for it only once, unless `update` is set."""

    def __init__(self, name: str, revision: str | None, *, update: bool) -> None:
        self._revision = revision or "main"
        self.updates = update
        pinned = _read_pin(name, self._revision)
        if pinned and not update:
            self.commit = pinned["commit"]
            files = pinned["files"]
        else:
            self.commit, files = self._look_up(name, update)
        super().__init__(name, files)
        if pinned.get("commit") == self.commit:
            self.facts = pinned["facts"]

    def fetch(self, names: Iterable[str]) -> Path:
        from huggingface_hub.utils.tqdm import tqdm

        class LateBar(tqdm):
            """A progress bar that appears after a second, so that small files show none."""

            def __init__(self, *arguments: Any, **settings: Any) -> None:
                super().__init__(*arguments, **settings | {"delay": 1})  # type: ignore[no-untyped-call]

        for name in self._absent(names):
            self._download(name, tqdm_class=LateBar)
        return self._snapshot

    def missing_sizes(self, names: Iterable[str]) -> dict[str, int]:
        # A file that this commit shares with one that was downloaded before is only linked, and does not count.
        with ThreadPoolExecutor(_ASKING_THREADS) as pool:
            answers = list(pool.map(lambda name: self._download(name, dry_run=True), self._absent(names)))
        # A mirror need not tell a file's size.
        return {answer.filename: answer.file_size or 0 for answer in answers if answer.will_download}

    @property
    def _snapshot(self) -> Path:
        from huggingface_hub.file_download import repo_folder_name

        repository = repo_folder_name(repo_id=self.name, repo_type="model")
        return downloads_folder() / repository / "snapshots" / str(self.commit)

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.files and not (self._snapshot / name).is_file()]

    def _download(self, name: str, **settings: Any) -> Any:
        from huggingface_hub import hf_hub_download

        try:
            return hf_hub_download(self.name, name, revision=self.commit, **settings)
        except Exception as error:  # The hub client passes on its HTTP library's errors too.
            raise _not_supplied(self.name, f"{name} of {self.name} is not on this machine", error) from error

    def pin(self) -> None:
        pin = {
            "name": self.name,
            "revision": self._revision,
            "commit": self.commit,
            "files": self.files,
            "facts": self.facts,
        }
        write_note(note_path("pins", [self.name, self._revision]), pin)

    def _look_up(self, name: str, update: bool) -> tuple[str, list[str]]:
        """The commit and its files. If the hub does not answer, what another program has downloaded will do."""
        from huggingface_hub import HfApi, try_to_load_from_cache

        try:
            about = HfApi().model_info(name, revision=self._revision, timeout=HUB_TIMEOUT_S)
            return str(about.sha), [sibling.rfilename for sibling in about.siblings or ()]
        except Exception as error:
            if not update and not isinstance(error, ValueError):  # The hub client raises that for an invalid name.
                for config in ("config.json", "adapter_config.json"):
                    found = try_to_load_from_cache(name, config, revision=self._revision)
                    if isinstance(found, str):
                        snapshot = Path(found).parent
                        return snapshot.name, _snapshot_files(snapshot)
            raise _not_supplied(name, f"{name} is not a folder", error) from error


def downloads_folder() -> Path:
    """Where the hub's client keeps what it has downloaded. It may not exist yet."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def read_earlier_pin(path: Path) -> dict[str, Any]:
    """Reads a pin that a release wrote without a checksum. Raises ValueError, KeyError or TypeError if it is damaged."""
    content = json.loads(path.read_bytes())
    return {key: content[key] for key in ("name", "revision", "commit", "files", "facts")}


def _read_pin(name: str, revision: str) -> dict[str, Any]:
    """The commit that a name and a revision are pinned to, with its files and facts. It is empty if there is none."""
    key = [name, revision]
    path = note_path("pins", key)
    pin: dict[str, Any] | None = read_note(path)
    if pin is not None:
        return pin
    try:  # In a full or read-only cache, an earlier release's pin is still in its old place.
        return read_earlier_pin(path.with_name(f"{digest_of(key)[:32]}.json"))
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _snapshot_files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _not_supplied(name: str, what: str, error: Exception) -> InputError:
    """The error for a hub's refusal or silence. The hub's own advice comes too late in its message to be quoted."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return InputError(
            f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, "
            "and log in with `hf auth login`, using a token that may read gated repositories."
        )
    if isinstance(error, RevisionNotFoundError):
        return InputError(f"{name} has no such revision on the Hugging Face hub. Check --revision.")
    if isinstance(error, RepositoryNotFoundError):
        return InputError(
            f"{what}, and the Hugging Face hub has no such model. "
            "Check the name and, for a private model, log in with `hf auth login`."
        )
    return InputError(
        f"{what}, and the Hugging Face hub did not supply it ({one_line(error)}). Check the name and the connection. "
        "For a gated model, ask for access on its page, and log in with `hf auth login`."
    )


def find_repository(model: str | Path, revision: str | None = None, *, update: bool = False) -> Repository:
    """The local folder of that name, or else the hub's repository."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model is {type(model).__name__}; it must be a folder or a hub id like org/name.")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision is not None:
            raise InputError(f"{model} is a local folder, which has no revisions. Leave out --revision.")
        folder = Path(path).resolve()
        check_utf8(folder)
        try:
            return Repository(str(folder), os.listdir(folder))
        except OSError as error:
            raise InputError(f"cannot read {folder}: {error.strerror}. Check its rights.") from None
    if re.search(r"\.gguf$|-gguf:", path, re.IGNORECASE):
        raise gguf_refusal(str(model), _original_of_named_gguf(path))
    if os.path.exists(path) or not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise InputError(f"{model} is not a folder. Name the folder that holds config.json, or a hub id like org/name.")
    return HubRepository(model, revision, update=update)


def _original_of_named_gguf(name: str) -> Original | None:
    """The source of a GGUF file on this machine or on the hub. Of the hub's, only the card is downloaded."""
    if os.path.isfile(name):
        return original_of_gguf(Path(name))
    on_the_hub = _GGUF_ON_THE_HUB.fullmatch(name)
    if on_the_hub and not os.path.isdir(name.partition("/")[0]):
        with contextlib.suppress(InputError):
            return HubRepository(on_the_hub["repository"], None, update=False).original()
    return None


def check_utf8(path: Path) -> None:
    """Refuses a path that the libraries for safetensors and tokenizers could not open."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"the name of {path} is not UTF-8. Rename it, or choose another.") from None
