"""`orbitquant chat`"""

import contextlib
import io
import os
import re
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orbitquant.errors import InputError
from orbitquant.runtime.cli.conversation import Conversation
from orbitquant.runtime.cli.flags import load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings

_HELP = """\
/image FILE   Show an image with the next turn. Several may be given.
/system TEXT  Replace the system message. Without a text, show it.
/retry        Replace the last reply with a new one.
/save FILE    Write the conversation to a file.
/load FILE    Go on with a saved conversation.
/clear        Start a new conversation.
/exit         Leave. So does Ctrl-D.
/help         Show this.
Enter         Send the turn. A paste is one turn, however many lines it has.
Alt-Enter     Start a new line. So does Esc, then Enter.
Ctrl-C        Stop the reply, or clear what is typed."""


@with_flags(options=load_flags, settings=sampling_flags)
def chat(
    options: LoadOptions,
    settings: Settings,
    named: Annotated[
        str | None,
        Argument(metavar="MODEL", help=f"A model's folder or Hugging Face id; by default {DEFAULT_MODEL}."),
    ] = None,
    model: Annotated[str | None, Option("--model", "-m", help="The same as MODEL.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
) -> None:
    """Talk with a model in the terminal."""
    from orbitquant.runtime.load import load_text_model

    if named is not None and model is not None:
        raise InputError(f"two models are named, {named} and {model}, but a chat has one. Leave one out.")
    if model is None:
        model = DEFAULT_MODEL if named is None else named
    loaded = load_text_model(model, options)
    if not loaded.prompter.require_tokenizer().has_template:
        raise InputError(f"{model} has no chat template. Choose an instruct model, or use `generate`.")
    conversation = Conversation(loaded, settings, system)
    at_terminal = sys.stdin.isatty()
    read_turn = _terminal_reader() if at_terminal else _pipe_reader()
    with contextlib.suppress(EOFError):
        while True:
            try:
                turn = read_turn()
                if turn.strip() == "/exit":
                    return
                _respond(turn, conversation)
            except InputError as error:
                note(f"error: {error}")
            except KeyboardInterrupt:
                if not at_terminal:
                    raise


def _respond(turn: str, conversation: Conversation) -> None:
    """Carries out a slash command, or has the model answer the turn."""
    match turn.strip().split(maxsplit=1):
        case []:
            pass
        case ["/system"]:
            note(conversation.system or "[there is no system message]")
        case ["/system", text]:
            conversation.set_system(text)
        case ["/image", file]:
            conversation.attach(_path(file))
        case ["/image"]:
            raise InputError("/image needs a file, as in /image photo.jpg.")
        case ["/retry"]:
            conversation.retry()
        case ["/save", file]:
            conversation.save(_path(file))
        case ["/load", file]:
            conversation.load(_path(file))
        case ["/save" | "/load" as command]:
            raise InputError(f"{command} needs a file, as in {command} chat.json.")
        case ["/clear"]:
            conversation.clear()
        case ["/help" | "/?"]:
            note(_HELP)
        case [command] if re.fullmatch(r"/[A-Za-z][\w-]*", command):
            raise InputError(f"{command} is not a command, and was not sent. /help lists the commands.")
        case _:
            try:
                conversation.answer(turn)
            except InputError as error:
                raise InputError(f"{error} That turn was left out.") from None


def _path(typed: str) -> Path:
    """A path as it is typed or dropped into a terminal: perhaps quoted or escaped, and with ~ for the home folder."""
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in typed):
        raise InputError("a file's name cannot hold a line break or another control character. Type it on one line.")
    path = os.path.expanduser(typed.strip("'\""))
    unescaped = re.sub(r"\\(.)", r"\1", path)
    if not os.path.lexists(path) and os.path.lexists(unescaped):
        return Path(unescaped)
    return Path(path)


def _terminal_reader() -> Callable[[], str]:
    """A function that lets the user edit a turn. It raises KeyboardInterrupt for Ctrl-C, and EOFError for Ctrl-D."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    note("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest.")
    return PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True)).prompt


def _pipe_reader() -> Callable[[], str]:
    """A function that reads the next line, and raises EOFError after the last."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # Bytes that are not UTF-8 are refused with their turn.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return input
