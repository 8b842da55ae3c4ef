"""The two ways in which a request can fail without it being a bug."""


class InputError(ValueError):
    """A mistake the user can mend. The message is one line: the cause, then the way out."""


class NumericalError(ArithmeticError):
    """The model produced NaN or infinity, so there is no token to trust."""
