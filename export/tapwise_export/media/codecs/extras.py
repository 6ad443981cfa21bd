"""The heavy readers, which are installed only on request."""

from importlib import import_module
from typing import Any

from tapwise_lowering.errors import InputError


def require(module: str, extra: str, what: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"it is {what}, which needs {module}: install Tapwise with its `{extra}` extra"
        ) from None
