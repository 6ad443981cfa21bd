"""The served models, by name."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tapwise_export.bundle import Bundle
from tapwise_export.comparison import compare
from tapwise_export.compiler import Compiler
from tapwise_lowering.errors import InputError
from tapwise_server.errors import NotFoundError


@dataclass(frozen=True)
class Model:
    name: str
    bundle: Bundle
    version: str = "1"


class Models:
    """Every executable comes from the given compiler, so where compiling happens is decided there."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._models: dict[str, Model] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def load(self, paths: Iterable[Path]) -> None:
        """Serve each bundle under its folder's name, once its executable gives the sample's outputs."""
        for path in paths:
            name = Path(os.path.abspath(path)).name  # noqa: PTH100 (a link keeps its own name)
            if name in self._models:
                raise InputError(
                    f"{self._models[name].bundle.path} and {path} would both be served as {name!r}"
                )
            bundle = Bundle(path, self._compiler)
            outputs = bundle.run(bundle.sample_inputs)
            compare(
                f"{name}'s executable", outputs, bundle.sample_outputs, {}, bundle.manifest.tolerance_override
            )
            self._models[name] = Model(name, bundle)

    def get(self, name: str, version: str | None = None) -> Model:
        if name not in self._models:
            raise NotFoundError(
                f"unknown model {name!r}; this server has {', '.join(map(repr, self._models)) or 'none'}"
            )
        model = self._models[name]
        if version not in (None, model.version):
            raise NotFoundError(f"model {name!r} has no version {version!r}; it has {model.version}")
        return model
