"""Takes a client's text out of an error's message, so that the log can say why a request was refused.

A message may quote any part of a body, cut or escaped, so searching it for the body's text would miss some. Instead,
only those phrases are kept that the modules which raised the error have as string literals.
"""

import ast
import inspect
import re
import sys
import traceback
from functools import cache

from orbitquant.runtime.serve.errors import ApiError

_OMISSION = "..."
_QUOTATION = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def redacted_message(error: ApiError) -> str:
    """The error's message, with three dots in place of each value that was put into it."""
    phrases = {phrase for module in _raising_modules(error) for phrase in _literals(module) if phrase in error.message}
    if not phrases:
        return _OMISSION
    longest_first = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    # A quotation is passed over whole, since a client's text may well hold some of our words.
    pattern = rf"(?P<phrase>(?<!\w)(?:{longest_first})(?!\w))|{_QUOTATION}"

    pieces = []
    kept_until = 0
    for match in re.finditer(pattern, error.message):
        if not match["phrase"]:
            continue
        if error.message[kept_until : match.start()].strip(" ,.:;"):
            pieces.append(_OMISSION)
        pieces.append(match["phrase"])
        kept_until = match.end()
    if error.message[kept_until:].strip(" ,.:;"):
        pieces.append(_OMISSION)
    return " ".join(pieces)


def _raising_modules(error: BaseException | None) -> set[str]:
    """The names of our modules that an error, or one that caused it, has passed through."""
    names = set()
    while error:
        names |= {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
        error = error.__cause__ or error.__context__
    return {name for name in names if name.startswith("orbitquant.")}


@cache
def _literals(module_name: str) -> frozenset[str]:
    """A module's string literals that hold a word, with the fixed parts of its f-strings."""
    source = inspect.getsource(sys.modules[module_name])
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    phrases = [constant.lstrip(" ,.:;)").rstrip(" (") for constant in constants if isinstance(constant, str)]
    return frozenset(phrase for phrase in phrases if re.search(r"[A-Za-z]{2}", phrase))
