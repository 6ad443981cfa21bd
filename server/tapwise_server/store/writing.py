"""A write that fails says what was being written, and where."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OF_A_WRITE = (*NO_ROOM, errno.EROFS, errno.EACCES, errno.EIO)


class WriteError(OSError):
    def __str__(self) -> str:
        return str(self.strerror)


@contextmanager
def writing(what: str, where: object) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except (OSError, SafetensorError) as error:
        told = re.search(r"os error (\d+)", str(error))  # safetensors gives the number only as text
        if (number := int(told[1]) if told else getattr(error, "errno", 0)) not in _OF_A_WRITE:
            raise
        raise WriteError(number, f"cannot write {what} to {where}: {os.strerror(number)}") from None
