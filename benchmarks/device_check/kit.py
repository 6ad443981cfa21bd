"""Gathers the wheels that the device check needs on a machine with no network: `make device-kit`."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

THERE = {"jax", "jaxlib", "torch", "numpy", "scipy", "ml-dtypes", "pillow", "pyyaml", "sympy"}
"""What that machine is taken to have, with whatever JAX needs."""
UNUSED = {"obstore", "nibabel", "pillow-heif", "uvloop", "grpcio", "grpcio-health-checking"}
"""The check uses no S3 bucket, scan, HEIC photo or gRPC. Without uvloop, a server runs on asyncio's loop."""
UNUSED |= {"opentelemetry-exporter-otlp-proto-http"}
MAX_BYTES = 55 * 10**6
_PYTHON = "3.12"
_PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_26", "_2_24", "_2_17", "2014", "1")]


def needs(name: str, extras: set[str], found: dict[str, str]) -> dict[str, str]:
    """Each package that `name` needs → the version that is installed here, which the tests pass with."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        needed, marker = canonicalize_name(requirement.name), requirement.marker
        there = ({"extra": extra, "python_version": _PYTHON} for extra in extras or {""})
        if needed not in THERE | UNUSED and (marker is None or any(map(marker.evaluate, there))):
            found[needed] = metadata.version(needed)
            needs(needed, requirement.extras, found)
    return found


def _without_llvm(wheel: Path) -> None:
    """LLVM alone is larger than a kit may be. What the check does on the CPU then takes plain XLA."""
    with ZipFile(wheel) as whole:
        kept = {name: whole.read(name) for name in whole.namelist() if not name.endswith(".so")}
    with ZipFile(wheel, "w", ZIP_DEFLATED) as small:
        for name, data in kept.items():
            small.writestr(name, data)


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    machine = ["--python-version", _PYTHON, "--only-binary=:all:", *(f"--platform={p}" for p in _PLATFORMS)]
    pins = [f"{name}=={version}" for name, version in needs("tapwise", set(), {}).items()]
    subprocess.run([*pip, "download", "--no-deps", *machine, "--dest", str(folder), *pins], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", str(folder), "."], check=True)
    _without_llvm(next(folder.glob("llvmlite-*.whl")))
    size = sum(wheel.stat().st_size for wheel in folder.iterdir())
    print(f"{folder} has {len(pins) + 1} wheels, {size / 1e6:.1f} MB.")
    if size > MAX_BYTES:
        sys.exit(f"error: that is more than {MAX_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
