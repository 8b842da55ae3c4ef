"""The output folder. A result appears whole or not at all, so the folder itself says what is finished."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import locked_folder, write_atomically
from orbitquant.runtime.batch.fingerprint import ATTENTION_SCHEDULES, UNSTATED_TOKEN_LIMIT, Run, positions_taken
from orbitquant.runtime.batch.legacy import fingerprints_over_earlier_files, legacy_fingerprints
from orbitquant.runtime.batch.tasks import LABELS, Task, TextRequest
from orbitquant.runtime.batch.worker import Finished
from orbitquant.runtime.support.checks import MAX_COUNT


class OtherDefaultCache(InputError):
    """A stored result has another type of cache than the default one, so going on would leave a mix of both."""


class Results:
    """The results in an output folder: the file ID.json for a text or for vectors, and the folder ID for a song."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder = folder
        self._run = run

    def find(self, task: Task) -> dict[str, Any] | None:
        """The record of the task's result, if that is in the folder already.

        Anything else under the task's name raises InputError, so it is neither overwritten nor taken for the result.
        """
        path = self._record_path(task)
        target = path.parent if task.is_song else path
        if not os.path.lexists(target):
            return None
        complaint = f"{target} is not the result of this request, model and flags"
        record = _read_record(task, path)
        if record is not None:
            stored_task = _stored_variant(self._run, task, record)
            if stored_task is not None:
                self._check_limits(task, stored_task, record, complaint)
                return record
            self._check_cache_type(task, record, complaint)
        raise InputError(f"{complaint}. Delete it, or change the id or --output.")

    def _check_limits(self, task: Task, stored_task: Task, record: dict[str, Any], complaint: str) -> None:
        """Refuses a stored text that would end elsewhere under the limits of this task and run."""
        if not isinstance(task.request, TextRequest) or not isinstance(stored_task.request, TextRequest):
            return
        asked = task.request.settings
        stored = stored_task.request.settings
        tokens = len(record["token_ids"])
        if asked.max_new_tokens != stored.max_new_tokens:
            if record["finish_reason"] == "length" and stored.reaches_token_limit(tokens):
                raise InputError(
                    f"{complaint}: it was cut off at {tokens} tokens. "
                    f"Delete it to have it written again, or keep it with --max-new-tokens {tokens}."
                )
            if asked.reaches_token_limit(tokens):
                raise InputError(
                    f"{complaint}: it has {tokens} tokens, so this token limit would cut it off. "
                    "Raise the limit, or delete it."
                )
        if not self._run.length_agrees(task.request, record):
            raise InputError(
                f"{complaint}: it would end elsewhere under this --max-length. "
                f"It took {positions_taken(record)} positions. Give that as --max-length, or delete it."
            )

    def _check_cache_type(self, task: Task, record: dict[str, Any], complaint: str) -> None:
        """Refuses a stored result that differs from the task's only in the type of its cache."""
        other = self._run.with_other_cache()
        if _stored_variant(other, task, record) is None:
            return
        error = OtherDefaultCache if self._run.options.kv is None else InputError
        raise error(
            f"{complaint}: its cache was {other.facts.kv}, and this run's is {self._run.facts.kv}. "
            f"Resume with --kv {other.facts.kv}, or change --output."
        )

    def relabel(self, task: Task, record: dict[str, Any]) -> bool:
        """Gives a stored result the task's labels, if it has others. Returns whether it had."""
        section = _batch_section(task, record)
        stored = {key: section.pop(key) for key in LABELS if key in section}
        # They are compared as JSON, since to Python 1 equals True.
        if json.dumps(stored, sort_keys=True) == json.dumps(task.labels, sort_keys=True):
            return False
        section.update(task.labels)
        self._write_record(task, record)
        return True

    def write(self, task: Task, finished: Finished) -> None:
        """Stores a result, with the task's labels and fingerprint."""
        added = {**task.labels, "fingerprint": self._run.fingerprint(task)}
        result = finished.result
        if isinstance(result, dict):
            self._write_record(task, {"id": task.id, **result, **added})
        else:
            result.runtime |= added
            result.save(self._folder / task.id, format=self._run.audio_format)

    def _record_path(self, task: Task) -> Path:
        if not task.is_song:
            return self._folder / f"{task.id}.json"
        from orbitquant.runtime.song.storage import RESULT

        return self._folder / task.id / RESULT

    def _write_record(self, task: Task, record: dict[str, Any]) -> None:
        indent = 2 if task.is_song else None  # The others have one line, to join into JSON Lines.
        text = json.dumps(record, ensure_ascii=False, indent=indent)
        try:
            # Metadata may hold half a surrogate pair, which backslashreplace writes as a valid JSON escape.
            write_atomically(self._record_path(task), f"{text}\n".encode(errors="backslashreplace"))
        except OSError as error:
            raise InputError(
                f"cannot write to {self._folder}: {error.strerror}. Mend that and rerun; what is finished stays."
            ) from None


def _read_record(task: Task, path: Path) -> dict[str, Any] | None:
    """A stored record, or None if the file is not one that a batch wrote for this kind of task."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        required = [_batch_section(task, record)["fingerprint"]]
        if isinstance(task.request, TextRequest):
            required += [positions_taken(record), record["finish_reason"]]
        if task.embeds:
            required.append(record["embeddings"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError):  # It may hold anything.
        return None
    return record if all(required) else None


def _stored_variant(run: Run, task: Task, record: dict[str, Any]) -> Task | None:
    """The variant of the task that has the record's fingerprint, in any of the forms that releases have written."""
    stored = _batch_section(task, record)["fingerprint"]
    for variant in _variants(task, record):
        current = (run.fingerprint(variant, attention) for attention in ATTENTION_SCHEDULES)
        earlier = fingerprints_over_earlier_files(run, variant)
        if stored in current or stored in earlier or stored in legacy_fingerprints(run, variant):
            return variant
    return None


def _variants(task: Task, record: dict[str, Any]) -> Iterator[Task]:
    """Yields the task, and then the tasks whose result may serve it too.

    Those have the record's token limit, which matters only where it cuts, or a strict schema in place of a lax one.
    """
    yield task
    if not isinstance(task.request, TextRequest):
        return
    asked = task.request.settings
    limits = [asked.max_new_tokens]
    stored_limit = record.get("max_new_tokens", UNSTATED_TOKEN_LIMIT)
    if stored_limit is None or (type(stored_limit) is int and 1 <= stored_limit <= MAX_COUNT):
        limits.append(stored_limit)
    for limit, is_strict in product(limits, {asked.strict_schema, True}):
        settings = replace(asked, max_new_tokens=limit, strict_schema=is_strict)
        yield replace(task, request=replace(task.request, settings=settings))


def _batch_section(task: Task, record: dict[str, Any]) -> Any:
    """The section of a record that holds the fingerprint and the labels."""
    return record["runtime"] if task.is_song else record


@contextlib.contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Makes the output folder if need be, and locks it for the block."""
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked_folder(folder))
        except BlockingIOError:
            raise InputError(f"another batch is writing to {folder}. Wait for it, or change --output.") from None
        except OSError as error:
            raise InputError(f"cannot use {folder} as a folder: {error.strerror}. Choose another --output.") from None
        yield
