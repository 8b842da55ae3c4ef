"""`orbitquant chat`"""

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.runtime.cli.flags import ModelName, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.serve.scheduler import check_shareable, lasting_decoder
from orbitquant.runtime.serve.text_model import load_text_model
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions
from orbitquant.runtime.text.model import Model, Stream
from orbitquant.runtime.text.prompts import Settings


@with_flags(options=load_flags, settings=sampling_flags)
def chat(
    options: LoadOptions,
    settings: Settings,
    model: ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, Option(help="A system message.")] = None,
) -> None:
    """Talk with a model in the terminal, one line a turn."""
    check_shareable(settings)
    loaded = load_text_model(model, options)
    if not (loaded.prompter.tokenizer and loaded.prompter.tokenizer.has_template):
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
    """Keeps one decoder, so a turn prefills only what its cache lacks."""

    def __init__(self, model: Model, settings: Settings, system: str | None) -> None:
        self._model, self._settings = model, settings
        self._decoder = lasting_decoder(model, 1, capture_sampling=settings.capture_sampling)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, text: str) -> None:
        """Print the reply. If Ctrl-C cuts it short, the conversation keeps what was shown."""
        messages = [*self._messages, {"role": "user", "content": text}]
        with _deferred_interrupt() as interrupted:
            reply, _ = self._model.begin_reply(messages, self._settings)
            with contextlib.closing(Stream(self._model.run(reply, self._decoder, reuse_cache=True))) as stream:
                for piece in stream:
                    print(piece, end="", flush=True)
                    if interrupted.is_set():
                        break
            print(flush=True)
        self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        if stream.result is None:
            note("[interrupted]")
        elif stream.result.finish_reason == "length":
            limit = "--max-new-tokens" if len(reply.token_ids) == self._settings.max_new_tokens else "--max-length"
            note(f"[cut off at {limit}]")


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C only sets the event: raised in the middle of a step, it could leave the decoder half updated."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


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
