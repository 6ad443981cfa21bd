"""The worker that a server starts: its settings come on standard input, and it stops when that closes."""

import os
import sys
import threading

from tapwise_server import logs
from tapwise_server.jobs.worker import Worker
from tapwise_server.settings import Settings


def main() -> None:
    settings, stop = Settings.model_validate_json(sys.stdin.readline()), threading.Event()

    logs.to_stderr(settings.log_format, level=settings.log_level)

    def stop_with_server() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    threading.Thread(target=stop_with_server, daemon=True).start()
    # It shares the server's cards, but for a TPU, which has one owner.
    Worker(settings, devices={settings.device} - {"tpu"}).run(stop)


if __name__ == "__main__":
    main()
