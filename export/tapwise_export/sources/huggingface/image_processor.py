"""A Hugging Face model's own image processor, as a `processing` that is shown to give the same tensors."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tapwise_export.errors import summary
from tapwise_export.media import fitting
from tapwise_export.media.picture import Picture
from tapwise_export.media.processing import Processing, Suggested, merged
from tapwise_export.media.spec import completed_input
from tapwise_export.media.tasks import boxes
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import FLOAT32

_TOLERANCE = 1e-5
_AS_EXPORTED = {"fit": "resize", "size": None, "resize_to": None, "keep_aspect": None}
_AS_EXPORTED |= {"shorter_side": None, "longer_side": None}
_KINDS = {
    "ForImageClassification": ("labels", "logits"),
    "ForSemanticSegmentation": ("classes", "logits"),
    "ForDepthEstimation": ("depth", "predicted_depth"),
    "ForImageSuperResolution": ("image", "reconstruction"),
    "ForObjectDetection": ("boxes", "logits"),
}
_SAMPLE_SIDES = [256, 352]
"""For a model of any size. It sets only the sample, and a small one is verified sooner."""

log = logging.getLogger(__name__)


def processing_for(
    source: str,
    model: Any,
    wanted: Mapping[str, Any] | None,
    shape: Sequence[int] = (),
    dynamic: Sequence[int] = (),
) -> Mapping[str, Any] | None:
    """The model's own processing, with the user's on top. `shape` is the sample's, if there is one yet."""
    own = _own(source.removeprefix("hf:"), model)
    if own is None:
        return wanted
    both = merged(merged({}, own), wanted or {})
    if {"size", "fit"} & merged({}, wanted or {})["input"].keys():  # the user's own way to fit it
        both = merged({**both, "input": {**both["input"], "shorter_side": None, "longer_side": None}}, wanted)
    size, varies = both["input"].get("size"), {2, 3} <= {axis % 4 for axis in dynamic}
    by_aspect = both["input"].get("keep_aspect") or both["input"].get("shorter_side")
    differs = (size and tuple(shape[2:]) != (size * 2)[:2]) or by_aspect
    if len(shape) != 4 or varies or not differs or "size" in (wanted or {}).get("input", {}):
        return both if wanted else Suggested(both)
    log.warning(
        "%s's processor has other sizes than the exported %s. Pictures are resized to that.",
        source,
        shape[2:],
    )
    both = merged({**both, "input": {**both["input"], **_AS_EXPORTED}}, wanted or {})
    return both if wanted else Suggested(both)


def _own(name: str, model: Any) -> dict[str, Any] | None:
    """None for a model that takes no pictures, or whose processor does what `processing` cannot."""
    if "pixel_values" not in str(getattr(model, "main_input_name", "")):
        return None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
        found = next((spec for spec in _candidates(processor) if _matches(spec, processor)), None)
        why = f"no fit gives the tensors of its {type(processor).__name__}"
    except Exception as error:  # transformers reports a missing file or package with errors of many types
        found, why = None, f"its image processor cannot be used ({summary(error, lines=1)[:120]})"
    if found is None:
        log.warning("hf:%s gets no processing of its own, since %s. Write one for --processing.", name, why)
        return None
    kind, output = next(
        (both for end, both in _KINDS.items() if end in type(model).__name__), ("tensor", None)
    )
    if kind == "boxes":
        head = (
            _detection_head(model, processor) if hasattr(processor, "post_process_object_detection") else None
        )
        if head is None:
            log.warning("hf:%s gets no processing of its own, since its boxes are read in another way.", name)
            return None
        return {"input": found, "output": head}
    classes = model.config.id2label if kind in ("labels", "classes") else None
    return {"input": found, "output": {"kind": kind, "name": output, "classes": classes}}


def _detection_head(model: Any, processor: Any) -> dict[str, Any] | None:
    """The way of reading boxes that is shown to agree with the processor's own post-processing."""
    from transformers import BatchFeature

    random, count = np.random.default_rng(0), len(names := model.config.id2label)
    classes = [names.get(number, "N/A") for number in range(count)]
    places = random.uniform(0.2, 0.4, (1, 300, 4)).astype(np.float32)
    for activation, columns, most in (
        ("softmax", count + 1, None),
        ("sigmoid", count, 100),
        ("sigmoid", count, 300),
    ):
        head: dict[str, Any] = {"kind": "boxes", "name": "logits", "boxes": "pred_boxes", "classes": classes}
        head |= {"activation": activation, "max_boxes": most}
        logits = random.normal(0, 3, (1, 300, columns)).astype(np.float32)
        outputs = BatchFeature({"logits": logits, "pred_boxes": places}, tensor_type="pt")
        theirs = processor.post_process_object_detection(outputs, threshold=0.5)[0]["scores"].numpy()
        output = boxes.completed(Processing.from_json({"output": head}).output)
        ours = boxes.detect(logits[0], places[0], None, output, (1, 1))
        if len(theirs) == len(ours.scores) and np.allclose(
            np.sort(theirs), np.sort(ours.scores), atol=_TOLERANCE
        ):
            return head
    return None


def _candidates(processor: Any) -> Iterator[dict[str, Any]]:
    def setting(name: str, switch: str | None = None) -> Any:
        return getattr(processor, name, None) if switch is None or getattr(processor, switch, False) else None

    def sides(size: Any) -> list[int] | None:
        return [size["height"], size["width"]] if size and size.get("height") else None

    size, crop = setting("size", "do_resize"), sides(setting("crop_size", "do_center_crop"))
    shorter, resample = size and size.get("shortest_edge"), setting("resample")
    values = {
        "color": "bgr" if setting("do_flip_channel_order") else "rgb",
        "range": [0, 255 * (setting("rescale_factor", "do_rescale") or 1)],
        "mean": setting("image_mean", "do_normalize"),
        "std": setting("image_std", "do_normalize"),
        "resample": None if resample is None else Image.Resampling(resample).name,
    }
    if crop:
        yield {**values, "fit": "crop", "size": crop, "resize_to": shorter or sides(size)}
    if shorter and setting("crop_pct"):
        yield {**values, "fit": "crop", "size": shorter, "resize_to": int(shorter / setting("crop_pct"))}
    if size:
        yield {**values, "fit": "resize", "size": sides(size) or shorter}
    if shorter:
        sized = {"shorter_side": shorter, "longer_side": size.get("longest_edge")}
        yield {**values, "fit": "resize", "size": _SAMPLE_SIDES, **sized}
    if setting("keep_aspect_ratio"):
        yield {
            **values,
            "fit": "resize",
            "size": sides(size),
            "keep_aspect": setting("ensure_multiple_of") or 1,
        }
    if not size:
        yield {**values, "fit": "pad", "pad_mode": "symmetric"}


def _matches(candidate: dict[str, Any], processor: Any) -> bool:
    for sides in ((301, 457), (613, 211)):
        pixels = np.random.default_rng(0).integers(0, 256, (*sides, 3), np.uint8)
        theirs = np.asarray(processor(images=Image.fromarray(pixels), return_tensors="np")["pixel_values"])
        try:
            spec = completed_input(
                Processing.from_json({"input": candidate}).input, "", theirs.shape, FLOAT32
            )
        except InputError:
            return False
        ours = fitting.fit(Picture(pixels, 255, "png"), spec, spec.size or (), 1 << 26).x
        if ours.shape != theirs.shape[1:] or np.abs(ours - theirs[0]).max() > _TOLERANCE * max(
            1, np.abs(ours).max()
        ):
            return False
    return True
