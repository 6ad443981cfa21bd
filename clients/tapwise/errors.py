"""What can go wrong between a client and a server. Each error carries the server's own message."""

from tapwise_lowering.errors import TapwiseError


class RemoteError(TapwiseError):
    """A server refused a request, or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class AccessError(RemoteError):
    """The token is missing, unknown, or lacks the scope."""


class NotFoundError(RemoteError):
    """No such model, version, dataset or job."""


class UnavailableError(RemoteError):
    """The server is away, busy or not ready. The same call may succeed later."""


class JobError(RemoteError):
    """A job failed, or was cancelled."""


def for_status(message: str, status: int) -> RemoteError:
    kinds: dict[int, type[RemoteError]] = {401: AccessError, 403: AccessError, 404: NotFoundError}
    kinds |= dict.fromkeys((429, 502, 503, 504), UnavailableError)
    return kinds.get(status, RemoteError)(message, status)
