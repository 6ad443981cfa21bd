"""Errors of export and of bundles."""

from tapwise_lowering.errors import TapwiseError


class ExportError(TapwiseError):
    """A model could not be loaded, captured or written."""


class VerificationError(ExportError):
    """An exported form disagrees with the source."""


class BundleError(TapwiseError):
    """A folder is not a whole bundle that this release can read."""


def summary(error: BaseException, lines: int = 3) -> str:
    """Another library's error in short: the type and first lines of its root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(line.strip() for line in str(error).strip().splitlines()[:lines] if line.strip())
    return text if isinstance(error, TapwiseError) else f"{type(error).__name__}: {text}"
