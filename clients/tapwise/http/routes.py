"""The paths of a server's API. This is quick to import, as the command's help needs."""

from urllib.parse import quote

from tapwise_lowering.errors import InputError


def _segments(*parts: str | int) -> str:
    """Each part stays one segment of the path, whatever it holds."""
    if any(not str(part).strip(".") or "/" in str(part) for part in parts):
        raise InputError(f"a name cannot be empty, only dots, or hold a slash; got {list(parts[1:])}")
    return "/".join(quote(str(part), safe="") for part in parts)


def route(*parts: str | int) -> str:
    return "/api/v1/" + _segments(*parts)


def split(reference: str) -> tuple[str, str]:
    """`NAME[@VERSION]` as its name and its version."""
    name, at, version = reference.partition("@")
    return name, version if at else "latest"


def version_route(reference: str, *more: str) -> str:
    name, version = split(reference)
    return route("models", name, "versions", version, *more)


def pinned_route(reference: str, *more: str) -> str:
    """For a change to one version, where a bare name would be a slip."""
    if "@" not in reference:
        raise InputError(f"expected NAME@VERSION, got {reference!r}")
    return version_route(reference, *more)


def model_route(reference: str, *more: str) -> str:
    """In the inference protocol."""
    name, at, version = reference.partition("@")
    return "/v2/" + _segments("models", name, *(("versions", version) if at else ()), *more)
