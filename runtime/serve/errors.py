"""The error that a client gets, before a protocol has put it into its own format."""

import reprlib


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


def check_model_name(asked: object, served: str) -> None:
    """Raises a 404 unless a client asks for the model that is served."""
    if asked != served:
        message = f"the model {reprlib.repr(asked)} is not served here. Ask for {served!r}."
        raise ApiError(404, message, "model_not_found", "model")
