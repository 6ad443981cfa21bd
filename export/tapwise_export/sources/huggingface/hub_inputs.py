"""A sample and dynamic axes for a Hugging Face model, from its configuration, when the user gives none."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from tapwise_export.errors import summary
from tapwise_export.format.storage import Arrays
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import DTYPES

_BATCH, _TOKENS, _TARGET_TOKENS = 2, 16, 6
_Inputs = dict[str, tuple[Any, dict[int, str]]]
"""Name → the sample and its dynamic axes."""


def default(
    source: str, model: Any, processing: Mapping[str, Any] | None
) -> tuple[Arrays, dict[str, dict[int, str]]]:
    """Seeded noise in the form of `forward`'s keyword arguments, and their dynamic axes."""
    config, random = model.config, np.random.default_rng(0)
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    found: _Inputs = {}
    if main == "input_ids":
        found |= _text(config.get_text_config(), random)
    if main == "pixel_values" or hasattr(config, "vision_config"):
        found |= _pictures(
            getattr(config, "vision_config", config), (processing or {}).get("input", {}), random
        )
    if main in ("input_features", "input_values"):
        found |= _sound(source, main, random)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        ids = random.integers(0, config.get_text_config(decoder=True).vocab_size, (_BATCH, _TARGET_TOKENS))
        found["decoder_input_ids"] = ids, {0: "batch", 1: "target_length"}
    if main not in found:
        raise InputError(
            f"{source} does not say what shape its {main} has; give it with --input {main}=SHAPE"
        )
    own = DTYPES[str(model.dtype).removeprefix("torch.")]
    kept = {name: found[name] for name in takes if name in found}
    sample = {name: x.astype(own) if x.dtype.kind == "f" else x for name, (x, _) in kept.items()}
    return sample, {name: axes for name, (_, axes) in kept.items()}


def _text(config: Any, random: np.random.Generator) -> _Inputs:
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    mask = np.ones((_BATCH, length), np.int64)
    mask[-1, length * 3 // 4 :] = 0  # so that verification sees some padding
    arrays = {"input_ids": random.integers(0, config.vocab_size, mask.shape), "attention_mask": mask}
    if getattr(config, "type_vocab_size", 0) > 1:
        arrays["token_type_ids"] = random.integers(0, 2, mask.shape)
    return {name: (array, {0: "batch", 1: "length"}) for name, array in arrays.items()}


def _pictures(config: Any, fit: Mapping[str, Any], random: np.random.Generator) -> _Inputs:
    size = fit.get("size") or getattr(config, "image_size", None)
    if not size:
        return {}
    sides = ([size] * 2 if isinstance(size, int) else [*size] * 2)[:2]
    varies = fit.get("keep_aspect") or fit.get("shorter_side")
    axes = {0: "batch", 2: "height", 3: "width"} if varies else {0: "batch"}
    return {
        "pixel_values": (random.standard_normal((_BATCH, getattr(config, "num_channels", 3), *sides)), axes)
    }


def _sound(source: str, name: str, random: np.random.Generator) -> _Inputs:
    from transformers import AutoFeatureExtractor

    try:
        extractor = AutoFeatureExtractor.from_pretrained(source.removeprefix("hf:"), trust_remote_code=False)
        rate = extractor.sampling_rate
        short, long = (
            extractor(
                [*random.normal(0, 0.1, (_BATCH, seconds * rate))], sampling_rate=rate, return_tensors="np"
            )[name]
            for seconds in (1, 2)
        )
    except Exception as error:  # transformers reports a missing file or package with errors of many types
        raise InputError(
            f"{source} has no feature extractor that works here ({summary(error, lines=1)[:120]}); "
            f"give the shape with --input {name}=SHAPE"
        ) from error
    varying = {axis: "length" for axis in range(short.ndim) if short.shape[axis] != long.shape[axis]}
    return {name: (short, {0: "batch", **varying})}
