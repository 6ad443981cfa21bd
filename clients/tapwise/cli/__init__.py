"""The `tapwise` command."""

import os
import signal
import sys

from tapwise.cli.commands import app


def main() -> None:
    from tapwise_export.allocator import keep_freed_memory
    from tapwise_lowering.errors import TapwiseError

    # JAX reserves most of any GPU that it opens, and these commands run on the CPU.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    keep_freed_memory()
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # so that scratch files are removed
    try:
        app(prog_name="tapwise")
    except (TapwiseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
