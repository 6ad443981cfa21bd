"""Errors of export, of bundles and of compiling."""

from tapwise_lowering.errors import TapwiseError


class ExportError(TapwiseError):
    """A model could not be loaded, captured or written."""


class VerificationError(ExportError):
    """An exported form disagrees with the source."""


class BundleError(TapwiseError):
    """A folder is not a whole bundle that this release can read."""


class CompileError(TapwiseError):
    """A model cannot be compiled for a target."""


class DoesNotFitError(CompileError):
    """A program needs more memory than its device has, or than it may take."""


class BrokenExecutableError(TapwiseError):
    """An executable fails to load or to run, or gives wrong results."""


class TooLargeError(TapwiseError):
    """Something is past a stated limit."""


def summary(error: BaseException, lines: int = 3) -> str:
    """Another library's error in short: the type and first lines of its root cause."""
    # JAX chains a note on where an op was traced, which is no cause.
    while error.__cause__ is not None and "JaxStackTrace" not in type(error.__cause__).__name__:
        error = error.__cause__
    text = " ".join(line.strip() for line in str(error).strip().splitlines()[:lines] if line.strip())
    return text if isinstance(error, TapwiseError) else f"{type(error).__name__}: {text}"
