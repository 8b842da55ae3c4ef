"""The output folder. A result appears whole or not at all, so the folder itself says what is finished."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.runtime.batch.tasks import Task, TextRequest
from orbitquant.runtime.batch.worker import Finished
from orbitquant.runtime.song.song import Song
from orbitquant.runtime.song.storage import RESULT


class Results:
    """A text is the file ID.json, and a song the folder ID."""

    def __init__(self, folder: Path, audio_format: str) -> None:
        self._folder, self._audio_format = folder, audio_format

    def holds(self, task: Task) -> bool:
        """Anything else under the task's name is refused: it is neither overwritten nor taken for the result."""
        is_text = isinstance(task.request, TextRequest)
        target = self._folder / (f"{task.id}.json" if is_text else task.id)
        if not os.path.lexists(target):
            return False
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((target if is_text else target / RESULT).read_bytes())
            if (record if is_text else record["runtime"])["fingerprint"] == task.fingerprint:
                return True
        raise InputError(
            f"{target} is not the result of this request, model and flags. Delete it, or change the id or --output."
        )

    def write(self, task: Task, finished: Finished) -> None:
        if isinstance(result := finished.result, Song):
            result.runtime["fingerprint"] = task.fingerprint
            result.save(self._folder / task.id, format=self._audio_format)
            return
        record = json.dumps({"id": task.id, **result, "fingerprint": task.fingerprint}, ensure_ascii=False)
        partial = self._folder / ".partial"  # There is one writer, and its next result replaces what a kill left.
        try:
            with partial.open("w", encoding="utf-8") as file:
                print(record, file=file, flush=True)
                os.fsync(file.fileno())
            partial.rename(self._folder / f"{task.id}.json")
        except OSError as error:
            raise InputError(
                f"cannot write to {self._folder}: {error.strerror}. Mend that and rerun; what is finished stays."
            ) from None


@contextlib.contextmanager
def open_results(folder: Path, audio_format: str) -> Iterator[Results]:
    """Locked for as long as this process lives in the block."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot use {folder} as a folder: {error.strerror}. Choose another --output.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another batch is writing to {folder}. Wait for it, or change --output.") from None
        yield Results(folder, audio_format)
    finally:
        os.close(descriptor)
