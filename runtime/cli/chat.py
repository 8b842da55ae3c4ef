"""`orbitquant chat`"""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.runtime.cli.flags import ModelName, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.load import load_text_model
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings
from orbitquant.runtime.text.model import TextModel


@with_flags(options=load_flags, settings=sampling_flags)
def chat(
    options: LoadOptions,
    settings: Settings,
    model: ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, Option(help="A system message.")] = None,
) -> None:
    """Talk with a model in the terminal, one line a turn."""
    loaded = load_text_model(model, options)
    if not loaded.prompter.require_tokenizer().has_template:
        raise InputError(f"{model} has no chat template. Choose an instruct model, or use `generate`.")
    conversation = Conversation(loaded, settings, system)
    for line in _typed_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            conversation.clear()
        elif line.strip():
            try:
                conversation.answer(line)
            except InputError as error:
                note(f"error: {error} That turn was left out; /clear starts a new conversation.")


class Conversation:
    def __init__(self, model: TextModel, settings: Settings, system: str | None) -> None:
        self._model, self._settings = model, settings
        model.scheduler.shrinks_when_idle = False  # The next turn starts from this one's pages.
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, text: str) -> None:
        """Print the reply. If Ctrl-C cuts it short, the conversation keeps what was shown."""
        messages = [*self._messages, {"role": "user", "content": text}]
        shown, result = "", None
        with (
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(self._model.start(messages, self._settings)) as stream,
        ):
            for piece in stream:
                print(piece, end="", flush=True)
                shown += piece
            result = stream.result
        print(flush=True)
        self._messages = [*messages, {"role": "assistant", "content": shown}]
        if result is None:
            note("[interrupted]")
        elif result.finish_reason == "length":
            limit = "--max-new-tokens" if len(result.token_ids) == self._settings.max_new_tokens else "--max-length"
            note(f"[cut off at {limit}]")


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # Bytes that are not UTF-8 are refused with their turn.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if at_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` line editing and a history.
        note("Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if at_terminal else "")
