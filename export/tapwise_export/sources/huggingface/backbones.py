"""DETR's checkpoints name a ResNet from timm, which needs torchvision. transformers has the same network."""

import importlib.util
import logging
from typing import Any

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_PARTS = {"conv": "convolution", "bn": "normalization"}

log = logging.getLogger(__name__)


def without_timm(config: Any) -> dict[str, str] | None:
    """If timm is missing, change `config` to transformers' own ResNet, and give the weights' new names."""
    from transformers import ResNetConfig

    wanted: Any = getattr(config, "backbone_config", None)
    depths = _DEPTHS.get(getattr(wanted, "backbone", ""))
    if not depths or getattr(config, "dilation", True) or importlib.util.find_spec("timm"):
        return None
    log.warning("timm is not installed, so the backbone is transformers' ResNet, with the same weights.")
    config.backbone_config = ResNetConfig.from_dict(
        {"depths": depths, "out_indices": list(wanted.out_indices)}
    )
    names = {}
    for number, (old, new) in enumerate(_PARTS.items()):
        names[rf"\.model\.{old}1\."] = f".model.embedder.embedder.{new}."
        for stage in range(4):
            before, after = rf"\.layer{stage + 1}\.(\d+)\.", rf".encoder.stages.{stage}.layers.\1."
            names[rf"{before}downsample\.{number}\."] = f"{after}shortcut.{new}."
            names |= {rf"{before}{old}{k + 1}\.": f"{after}layer.{k}.{new}." for k in range(3)}
    return names
