"""Loads a Hugging Face checkpoint in its own `transformers` class, with no code from its repository."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError
from tapwise_export.sources.errors import as_export_error
from tapwise_export.sources.huggingface import backbones
from tapwise_export.sources.pytorch import new_head

_HAS_CLASSES = re.compile(r"For(?!ZeroShot)\w*(Classification|Segmentation|ObjectDetection)")
_CLASSIFIERS = (
    "IMAGE_CLASSIFICATION",
    "SEMANTIC_SEGMENTATION",
    "SEQUENCE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)
"""transformers' tables of models. A backbone gets its head from the first that knows it."""

log = logging.getLogger(__name__)


def load_model(source: str, classes: Sequence[str] | None = None, reports: bool = True) -> Any:
    """`source` is `hf:ORG/NAME`. `reports` says which weights are not the checkpoint's."""
    with as_export_error(f"{source} could not be loaded"), new_head.seeded():
        model, fresh = _load(source.removeprefix("hf:"), classes)
    if reports and classes is not None:
        new_head.report(fresh, len(classes))
    elif reports and fresh:
        log.warning(
            "%s lacks %d weights, which are random here: %s", source, len(fresh), ", ".join(fresh[:5])
        )
    return model


def _load(name: str, classes: Sequence[str] | None) -> tuple[Any, list[str]]:
    """The model, and the names of its weights that the checkpoint did not fill."""
    try:
        import transformers
    except ImportError:
        raise ExportError("hf: sources need transformers: install Tapwise with its `hf` extra") from None
    transformers.utils.logging.disable_progress_bar()
    stated, _ = transformers.PreTrainedConfig.get_config_dict(name)
    # The checkpoint's own class, since AutoModel would drop a classifier's head.
    wanted = (stated.get("architectures") or ["AutoModel"])[0]
    kind: Any = getattr(transformers, wanted, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        if "auto_map" in stated:
            raise ExportError(
                f"hf:{name} needs code from its own repository, which Tapwise never runs. If you trust that "
                "code, load the model in a factory of your own and export file.py:factory."
            )
        kind = transformers.AutoModel
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False  # a cache is not a tensor
    compat.use_own_kernels(config)
    if classes is not None:
        kind = kind if _HAS_CLASSES.search(kind.__name__) else _classifier_for(config, name)
        config.id2label = dict(enumerate(classes))
        config.label2id = {label: number for number, label in enumerate(classes)}
    model, report = kind.from_pretrained(
        name,
        config=config,
        key_mapping=backbones.without_timm(config),
        trust_remote_code=False,
        weights_only=True,
        ignore_mismatched_sizes=classes is not None,
        output_loading_info=True,
    )
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _classifier_for(config: Any, name: str) -> Any:
    import transformers

    for task in _CLASSIFIERS:
        if type(config) in (table := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            kinds = table[type(config)]
            return kinds[0] if isinstance(kinds, tuple) else kinds
    raise ExportError(
        f"--classes: transformers has no classifier for hf:{name}, whose type is {config.model_type}. "
        "Add a head in a factory of your own, and export file.py:factory."
    )
