"""Errors that have their own HTTP status. Any other `TapwiseError` of a request is a 400."""

from tapwise_lowering.errors import TapwiseError


class NotFoundError(TapwiseError):
    """No such model or version."""


class TooLargeError(TapwiseError):
    """A request is past a limit."""
