"""What can go wrong with a request without it being a bug."""


class InputError(ValueError):
    """A mistake the user can mend. The message is one line: the cause, then the way out."""


class NumericalError(ArithmeticError):
    """The model produced NaN or infinity, so there is no token to trust."""


class FallbackWarning(RuntimeWarning):
    """The native kernels cannot serve a model, so it runs on the much slower torch ops."""


def one_line(error: BaseException) -> str:
    """A library's message, short enough to quote within a line of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
