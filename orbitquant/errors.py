"""The errors and warnings that a request can cause without there being a bug."""

import re

# All control characters but tab and line feed, and the halves of surrogate pairs that stand for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class InputError(ValueError):
    """A mistake that the user can fix. The message is one line: the cause, then the remedy."""

    def __str__(self) -> str:
        return escaped(super().__str__()).replace("\n", "\\n")


class ContextLengthError(InputError):
    """A prompt does not fit in max_length."""

    def __init__(self, message: str, *, tokens: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens  # The length of the prompt, or None if it was refused without being tokenized.
        self.limit = limit  # The most tokens that the prompt may have.


class MemoryShortage(InputError):
    """A model is refused for lack of memory, so it may load once another has been unloaded."""


class GrammarError(InputError):
    """A grammar that compiled has turned out too complex, or a dead end, in the middle of a reply."""


class KeywordError(InputError, TypeError):
    """A call has a keyword that it does not take."""


class NumericalError(ArithmeticError):
    """The model produced NaN or infinity, so there is no token to trust."""


class FallbackWarning(RuntimeWarning):
    """The native kernels cannot serve a model, so it runs on the much slower torch ops."""


def one_line(error: BaseException) -> str:
    """An exception's message as one line, short enough to quote within a message of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def escaped(text: str) -> str:
    """The text with its control characters written as escapes, so that a terminal shows them and does not obey them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
