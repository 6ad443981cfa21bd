"""Errors that have their own HTTP status. Any other `TapwiseError` of a request is a 400."""

from tapwise_lowering.errors import TapwiseError


class NotFoundError(TapwiseError):
    """No such model, version, alias, dataset, job or token."""


class NotAcceptableError(TapwiseError):
    """The result cannot be given in any type that the client accepts."""


class ConflictError(TapwiseError):
    """The request does not fit the present state of what it names."""


class UnavailableError(TapwiseError):
    """Something that the request needs is not there for now."""


class StoreError(UnavailableError):
    """The file store cannot be reached, or refuses."""


class ServingError(TapwiseError):
    """A model cannot be made ready, through no fault of the request."""


class BusyError(TapwiseError):
    """A queue is full."""


class UnauthorizedError(TapwiseError):
    """The request has no token that the server knows."""


class ForbiddenError(TapwiseError):
    """The caller may not do this."""


class StalledError(TapwiseError):
    """The client stopped sending its request."""


class DamagedError(ServingError):
    """A stored file is missing, or does not match its hash."""
