"""One owner for each accelerator. JAX reserves most of a GPU, and a TPU admits one process."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tapwise_export.compiling.hardware import Accelerator
from tapwise_export.storage import staged
from tapwise_lowering.errors import TapwiseError


class DeviceBusyError(TapwiseError):
    """Another process owns the accelerator."""


@contextmanager
def owned(accelerator: Accelerator, owner: str) -> Iterator[None]:
    """Hold the device for the block. The lock ends with the process, however that ends."""
    folder = Path(os.environ.get("TAPWISE_LOCK_DIR") or Path(tempfile.gettempdir()) / "tapwise-devices")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # every user of the machine shares its devices
    lock = FileLock(folder / f"{accelerator.id}.lock", mode=0o666, thread_local=False)
    note = folder / f"{accelerator.id}.owner"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        holder = note.read_text()[:200] if note.exists() else "another process"
        raise DeviceBusyError(f"the {accelerator.target.name} device is in use by {holder}") from None
    try:
        with staged(note) as new:
            new.write_text(f"{owner} (process {os.getpid()})")
            new.replace(note)
        yield
    finally:
        lock.release()
