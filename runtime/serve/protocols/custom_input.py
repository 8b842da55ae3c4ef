"""A custom tool's input, which the model writes as the one string of the arguments {"input": "..."}."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The whole characters at the start of a JSON string. The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\] | \\[^u] | \\u(?!d[89ab])[0-9a-f]{4} | \\ud[89ab][0-9a-f]{2}\\u[0-9a-f]{4} )*""",
    re.VERBOSE | re.IGNORECASE,
)


def custom_input(arguments: str) -> str:
    """The input of a finished call. Where no grammar has held the model to one string, it is all of the arguments."""
    parsed = json.loads(arguments)
    if isinstance(parsed, dict) and isinstance(parsed.get("input"), str):
        return str(parsed["input"])
    return arguments


class CustomInputReader:
    """Takes the input out of a call's arguments while they are being written."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_string = False

    def push(self, piece: str) -> str:
        """Takes more of the arguments, and returns the characters of the input that they complete."""
        self._unread += piece
        if not self._is_in_string:
            opening = _OPENING.match(self._unread)
            if opening is None:
                return ""
            self._unread = self._unread[opening.end() :]
            self._is_in_string = True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None  # The pattern also matches no characters at all.
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
