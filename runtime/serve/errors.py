"""The error that a client gets, before a protocol has put it into its own format."""

import logging

from orbitquant.errors import ContextLengthError, InputError, NumericalError, one_line
from orbitquant.runtime.text.bodies.fields import FieldError, abridged

_log = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    """A refusal or a failure. `code` names its kind for programs, and `field` the part of the body that is at fault.

    A prompt that is too long has its number of `tokens`, unless it was refused unread, and the `limit` that it exceeds.
    """

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        field: str | None = None,
        *,
        tokens: int | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.field = field
        self.tokens = tokens
        self.limit = limit


def bad_request(error: InputError, prompt_field: str | None = None) -> ApiError:
    """The 400 for a client's mistake. If that is a prompt's length, `prompt_field` is blamed."""
    refusal = ApiError(400, abridged(error))
    refusal.__cause__ = error
    if isinstance(error, FieldError):
        refusal.field = error.field
    if isinstance(error, ContextLengthError):
        refusal.code = "context_length_exceeded"
        refusal.field = prompt_field
        refusal.tokens = error.tokens
        refusal.limit = error.limit
    return refusal


def server_error(error: BaseException) -> ApiError:
    """Logs the failure of a request that had passed its checks, and returns the client's error."""
    _log.error("A request failed: %s", error, exc_info=error if is_unexpected(error) else None)
    if isinstance(error, InputError):  # The request was checked, so what it lacks now is memory.
        return ApiError(503, one_line(error))
    return ApiError(500, one_line(error))


def is_unexpected(outcome: object) -> bool:
    """Whether an outcome is an error of a kind that may mean that the model can no longer run."""
    return isinstance(outcome, BaseException) and not isinstance(outcome, InputError | NumericalError)
