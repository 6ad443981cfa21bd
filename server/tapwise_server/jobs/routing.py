"""Which queue a job waits in, and what would serve that queue."""

from collections.abc import Iterable

from tapwise_export.hardware import machine
from tapwise_export.hardware.targets import Target
from tapwise_server.jobs import spare_cores

URGENT = ".urgent"
"""For what a server is waiting on. A worker runs one job of each queue, so these wait behind no long job."""
EXPORT = "export"
_DEVICE, _TRAINING, _PREDICTION = "device", "training", "prediction"
SPARE_CORES = "spare.cpu"
"""For a prediction's helpers that run beside it, on cores that it leaves idle."""


def for_compiler(platform: str, urgent: bool = False) -> str:
    """An executable for the CPU is one for this process's CPU, so only its like can make it."""
    name = f"cpu.{machine.cpu_id()}" if platform == "cpu" else platform
    return name + URGENT * urgent


def for_device(target: Target, urgent: bool = False) -> str:
    return f"{_DEVICE}.{target.name}" + URGENT * urgent


def for_training(target: Target) -> str:
    """Apart from the compiles, which would otherwise wait for hours."""
    return f"{_TRAINING}.{target.name}"


def for_prediction(target: Target) -> str:
    return f"{_PREDICTION}.{target.name}"


def device_of(queue: str) -> Target | None:
    """What the jobs of a queue run on. None if they only compile for a device, or export."""
    purpose, _, name = queue.removesuffix(URGENT).partition(".")
    if purpose in (_DEVICE, _TRAINING, _PREDICTION) or queue == SPARE_CORES:
        return Target(name)
    return Target("cpu") if purpose == "cpu" else None


def places(queue: str, cards: Iterable[str]) -> int:
    """How many of a queue's jobs a worker runs at once: it trains and predicts on each of its cards."""
    if queue == SPARE_CORES:
        return spare_cores.places()
    device = device_of(queue)
    if device is None or queue not in (for_training(device), for_prediction(device)):
        return 1
    return sum(Target(name).platform == device.platform for name in cards) or 1


def unserved(queue: str) -> str:
    """What to tell of a job in a queue that no living worker listens to."""
    if (device := device_of(queue)) and device.platform != "cpu":
        platform, where = device.platform, f"on a machine with a {device.name} device"
    elif queue in (for_training(Target("cpu")), for_prediction(Target("cpu")), SPARE_CORES, EXPORT):
        platform, where = "cpu", "on any machine"
    elif (platform := queue.partition(".")[0]) == "cpu":
        where = "on a machine with the same CPU features as the server's"
    else:
        where = f"after `{machine.install_command(machine.EXTRAS[platform])}`"
    return (
        f"no live worker can take this job. Start one with `tapwise worker --target {platform}` {where}, "
        "with the server's --data-dir, or its TAPWISE_DATABASE_URL and TAPWISE_STORE_URL."
    )
