"""A bundle's `processing`: how a file becomes the model's input, and its output a file."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from tapwise_export.format.validation import adapter, expecting, validate
from tapwise_lowering.errors import InputError

T = TypeVar("T")
_SPELLINGS = {"colour": "color", "grey": "gray", "class_names": "classes", "normalise": "normalize"}
_SPELLINGS |= {"z_score": "zscore", "non_zero": "nonzero", "anti_alias": "antialias"}


def _word(value: Any) -> str:
    word = str(value).strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array, from the library
        value = value.tolist()
    if isinstance(value, str):
        value = value.strip("()[] ").split(",")
    if value in ([], ()):
        raise ValueError("expected at least one value")
    return value if isinstance(value, list | tuple) else [value]


def _in_order_of_id(names: Any) -> Any:
    if not isinstance(names, Mapping):
        if not isinstance(names, list | tuple):  # pydantic would take a set, in any order
            raise ValueError("expected a list of names")
        return names
    by_id = {str(key): name for key, name in names.items()}
    if by_id.keys() != set(map(str, range(len(names)))):
        raise ValueError("expected a name for every id from 0 up")
    return [by_id[str(number)] for number in range(len(names))]


def _rising(ends: tuple[float, ...]) -> tuple[float, ...]:
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("expected [lowest, highest]")
    return ends


def _window(value: Any) -> Any:
    """One pair of ends, or a pair for each channel. An end is a number, or a percentile such as `99.5%`."""

    def end(given: Any) -> float | str:
        text = str(given).strip()
        number = float(text.removesuffix("%"))
        if not math.isfinite(number) or (text.endswith("%") and not 0 <= number <= 100):
            raise ValueError
        return f"{number}%" if text.endswith("%") else number

    def pair(given: Any) -> tuple[float | str, ...]:
        low, high = ends = tuple(map(end, _listed(given)))
        if type(low) is type(high):
            _rising(tuple(float(str(each).removesuffix("%")) for each in ends))
        return ends

    try:
        listed = _listed(value)
        return tuple(map(pair, listed)) if isinstance(listed[0], list | tuple) else pair(listed)
    except ValueError:
        raise ValueError(
            "expected [lowest, highest], as numbers or as in [0.5%, 99.5%], or such a pair for each channel"
        ) from None


def _orientation(value: Any) -> str:
    code = str(value).strip().upper()
    if len(code) != 3 or not all(set(code) & set(axis) for axis in ("LR", "AP", "SI")):
        raise ValueError("expected three letters, as in RAS")
    return code


Word = Annotated[T, BeforeValidator(_word)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Flag = Annotated[bool, Field(strict=True), expecting("true or false")]
Name = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    expecting('text; in YAML, quote "no" and "on"'),
]
Positive = Annotated[float, Field(gt=0), expecting("a number above 0")]
Share = Annotated[float, Field(ge=0, lt=1), expecting("a share of at least 0 and below 1, such as 0.25")]
Count = Annotated[
    int,
    Field(ge=1, le=1 << 16),
    BeforeValidator(lambda value: adapter(float).validate_python(value)),  # YAML reads 1e3 as text
    expecting("a whole number from 1 to 65536"),
]
Interval = Annotated[Several[float], AfterValidator(_rising)]
Color = Literal["rgb", "bgr", "rgba", "gray"]


@dataclass(frozen=True)
class Input:
    name: Name | None = None
    channels_last: Flag = False
    color: Word[Color] | None = None
    orientation: Annotated[str, BeforeValidator(_orientation)] | None = None
    spacing: Several[Positive] | None = None
    window: Annotated[Any, AfterValidator(lambda value: value if value is None else _window(value))] = None
    range: Interval | None = None
    normalize: Word[Literal["zscore"]] | None = None
    nonzero: Flag | None = None
    """For `zscore`: zeros are left out of the statistics, and stay zero."""
    mean: Several[float] = (0.0,)
    std: Several[Positive] = (1.0,)
    fit: Word[Literal["resize", "crop", "letterbox", "pad", "tile", "none"]] = "resize"
    size: Several[Count] | None = None
    resample: Word[Literal["nearest", "bilinear", "bicubic", "lanczos", "area"]] = "bilinear"
    antialias: Flag | None = None
    """None is true for a picture. A volume is then resized trilinearly."""
    resize_to: Several[Count] | None = None
    """Before a crop: the shorter side alone, or every side."""
    keep_aspect: Count | None = None
    """For `resize`: keep the proportions, and round each side to a multiple of this."""
    shorter_side: Count | None = None
    longer_side: Count | None = None
    """For `resize`: keep the proportions, with the shorter side as given and the longer one at most so."""
    pad_mode: Word[Literal["constant", "reflect", "replicate", "symmetric"]] = "constant"
    fill: float = 0.0
    overlap: Several[Share] = (0.25,)
    blend: Word[Literal["constant", "gaussian"]] = "constant"
    batch: Count | None = None

    @property
    def windows(self) -> tuple[tuple[float | str, float | str], ...]:
        """One for all channels, one for each, or none."""
        given: Any = self.window or ()
        return (given,) if given and not isinstance(given[0], tuple) else given

    @property
    def has_one_shape(self) -> bool:
        """Whether every file gives a tensor of the same shape."""
        return self.fit not in ("pad", "none") and not (self.keep_aspect or self.shorter_side)


@dataclass(frozen=True)
class Output:
    name: Name | None = None
    kind: Word[Literal["labels", "classes", "mask", "depth", "image", "boxes", "tensor"]] = "tensor"
    classes: Annotated[tuple[Name, ...], BeforeValidator(_in_order_of_id)] | None = None
    top: Count = 5
    logits: Flag = True
    threshold: Share = 0.5
    scale: Positive | None = None
    range: Interval | None = None
    mean: Several[float] = (0.0,)
    std: Several[Positive] = (1.0,)
    # For `boxes`, where `name` is the output of scores.
    boxes: Name | None = None
    ids: Name | None = None
    box_format: Word[Literal["xyxy", "cxcywh", "xywh", "yxyx"]] | None = None
    box_units: Word[Literal["pixels", "relative"]] | None = None
    activation: Word[Literal["softmax", "sigmoid", "none"]] | None = None
    background: Word[Literal["first", "last", "none"]] | None = None
    objectness: Flag | None = None
    nms: Share | None = None
    max_boxes: Count | None = None


@dataclass(frozen=True)
class Processing:
    input: Input
    """For every input that `inputs` does not name."""
    output: Output
    inputs: dict[Name, Input] | None = None

    def of_input(self, name: str) -> Input:
        return (self.inputs or {}).get(name, self.input)

    def without_sizes(self) -> "Processing":
        """For a check against a graph whose sizes are not yet settled."""
        unsized = partial(replace, batch=None, size=None, resize_to=None)
        named = self.inputs and {name: unsized(options) for name, options in self.inputs.items()}
        return Processing(unsized(self.input), self.output, named)

    def to_json(self) -> dict[str, Any]:
        unused = {"input"} if self.inputs else None
        return dict(adapter(Processing).dump_python(self, mode="json", exclude=unused, exclude_none=True))

    @classmethod
    def from_json(cls, data: Any) -> "Processing":
        return validate(cls, _sections(data), "processing")


def _sections(data: Any) -> dict[str, Any]:
    """The sections, with every key in its one spelling. An empty value, as YAML allows, is the default."""
    sections = _fields("processing", data, Processing)
    for name, kind in (("input", Input), ("output", Output)):
        sections[name] = _fields(f"processing.{name}", sections.get(name, {}), kind)
    if not isinstance(named := sections.pop("inputs", {}), Mapping):
        raise InputError(f"processing.inputs: expected a mapping from each input's name, got {named!r:.60}")
    for name, own in named.items():
        fields = _fields(f"processing.inputs.{name}", {} if own is None else own, Input)
        sections.setdefault("inputs", {})[str(name)] = sections["input"] | fields
    return sections


def _fields(place: str, given: Any, kind: type) -> dict[str, Any]:
    known, spelt = kind.__annotations__, dict[str, Any]()
    if not isinstance(given, Mapping):
        raise InputError(f"{place}: expected a mapping with any of {', '.join(known)}, got {given!r:.60}")
    for key in given:
        if (first := spelt.setdefault(_word(key), key)) != key:
            raise InputError(f"{place}: {_word(key)!r} is given twice, as {first!r} and as {key!r}")
    return {word: given[key] for word, key in spelt.items() if given[key] is not None or word not in known}


class Suggested(dict[str, Any]):
    """A processing that the user did not ask for. If it does not fit the model, export goes on without it."""


def merged(base: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    """`changes` on top of `base`, field by field."""
    checked, given = asdict(Processing.from_json(changes)), _sections(changes)
    both = {
        name: {**base.get(name, {}), **{key: checked[name][key] for key in given[name]}}
        for name in ("input", "output")
    }
    named = dict(base.get("inputs") or {})
    for name, fields in given.get("inputs", {}).items():
        named[name] = {**named.get(name, {}), **{key: checked["inputs"][name][key] for key in fields}}
    return both | ({"inputs": named} if named else {})
