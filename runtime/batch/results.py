"""The output folder. A result appears whole or not at all, so the folder itself says what is finished."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import locked_folder, write_atomically
from orbitquant.runtime.batch.tasks import Task, TextRequest
from orbitquant.runtime.batch.worker import Finished


class Results:
    """The results in an output folder: the file ID.json for a text, and the folder ID for a song."""

    def __init__(self, folder: Path, audio_format: str) -> None:
        self._folder, self._audio_format = folder, audio_format

    def holds(self, task: Task) -> bool:
        """Whether the task's result is in the folder already.

        Anything else under the task's name raises InputError, so it is neither overwritten nor taken for the result.
        """
        is_text = isinstance(task.request, TextRequest)
        target = self._folder / (f"{task.id}.json" if is_text else task.id)
        if not os.path.lexists(target):
            return False
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(target.read_bytes()) if is_text else _song_runtime(target)
            if record["fingerprint"] == task.fingerprint:
                return True
        raise InputError(
            f"{target} is not the result of this request, model and flags. Delete it, or change the id or --output."
        )

    def write(self, task: Task, finished: Finished) -> None:
        if not isinstance(result := finished.result, dict):
            result.runtime["fingerprint"] = task.fingerprint
            result.save(self._folder / task.id, format=self._audio_format)
            return
        record = json.dumps({"id": task.id, **result, "fingerprint": task.fingerprint}, ensure_ascii=False)
        try:
            write_atomically(self._folder / f"{task.id}.json", f"{record}\n".encode())
        except OSError as error:
            raise InputError(
                f"cannot write to {self._folder}: {error.strerror}. Mend that and rerun; what is finished stays."
            ) from None


def _song_runtime(folder: Path) -> Any:
    """What a finished song's folder records of the run that made it."""
    from orbitquant.runtime.song.storage import RESULT

    return json.loads((folder / RESULT).read_bytes())["runtime"]


@contextlib.contextmanager
def open_results(folder: Path, audio_format: str) -> Iterator[Results]:
    """Makes the folder if need be, and locks it for the block."""
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked_folder(folder))
        except BlockingIOError:
            raise InputError(f"another batch is writing to {folder}. Wait for it, or change --output.") from None
        except OSError as error:
            raise InputError(f"cannot use {folder} as a folder: {error.strerror}. Choose another --output.") from None
        yield Results(folder, audio_format)
