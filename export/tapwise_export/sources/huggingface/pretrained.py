"""Loads a Hugging Face checkpoint in its own `transformers` class, with no code from its repository."""

import logging
from typing import Any

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError
from tapwise_export.sources.errors import as_export_error
from tapwise_export.sources.huggingface import backbones

log = logging.getLogger(__name__)


def load_model(source: str) -> Any:
    """`source` is `hf:ORG/NAME`."""
    with as_export_error(f"{source} could not be loaded"):
        return _load(source.removeprefix("hf:"))


def _load(name: str) -> Any:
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
    model, report = kind.from_pretrained(
        name,
        config=config,
        key_mapping=backbones.without_timm(config),
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        log.warning(
            "hf:%s lacks %d weights, which are random here: %s", name, len(missing), ", ".join(missing[:5])
        )
    return model
