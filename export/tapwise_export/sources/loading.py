"""Loads the model that a string names. This runs the user's code, so no upload ever gets here."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tapwise_export.sources.errors import as_export_error
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names

_FORMS = "file.py:factory, package.module:factory, file.pt2, file.onnx or hf:ORG/NAME"
_CLASS_COUNTS = ("num_classes", "n_classes", "num_labels", "classes", "out_channels")
"""What model libraries call the parameter."""


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the library: whoever holds one of its objects has."""
    return sys.modules.get(module) is not None and isinstance(value, getattr(sys.modules[module], name))


def is_torch(model: Any) -> bool:
    return is_instance(model, "torch.nn", "Module") or is_instance(model, "torch.export", "ExportedProgram")


def load_factory(source: str, classes: Sequence[str] | None = None) -> Any:
    """What `file.py:factory` or `package.module:factory` returns, for so many classes if it can be told."""
    place, colon, name = source.rpartition(":")
    if not (colon and place and name.isidentifier()):
        raise InputError(f"cannot export {source!r}: expected {_FORMS}")
    with as_export_error(f"{source} could not be loaded"):
        module = _import(place)
        check_names("factory", [name], [n for n in vars(module) if not n.startswith("__")], complete=False)
        factory = getattr(module, name)
        return factory if is_torch(factory) else factory(**_count_argument(factory, classes))


def _count_argument(factory: Any, classes: Sequence[str] | None) -> dict[str, int]:
    if classes is None:
        return {}
    parameters = inspect.signature(factory).parameters
    names = [name for name in _CLASS_COUNTS if name in parameters]
    # torchvision's and timm's factories hand their keywords on to the model.
    names += [_CLASS_COUNTS[0] for each in parameters.values() if each.kind is each.VAR_KEYWORD]
    return dict.fromkeys(names[:1], len(classes))


def existing_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    return path


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(place)
    path = existing_file(place).resolve()
    sys.path.insert(0, str(path.parent))  # for the files beside it, as `python file.py` would
    spec = importlib.util.spec_from_file_location(f"_tapwise_source_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
