"""The errors and warnings that a request can cause without there being a bug."""


class InputError(ValueError):
    """A mistake that the user can fix. The message is one line: the cause, then the remedy."""


class NumericalError(ArithmeticError):
    """The model produced NaN or infinity, so there is no token to trust."""


class FallbackWarning(RuntimeWarning):
    """The native kernels cannot serve a model, so it runs on the much slower torch ops."""


def one_line(error: BaseException) -> str:
    """An exception's message as one line, short enough to quote within a message of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
