"""The models, with random weights and no dropout, so that every contender's results can be compared."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolutions(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """14 convolutions with reflect pads, and bilinear upsampling."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_convolutions(a, b, b) for a, b in ((3, 32), (32, 64), (64, 128)))
        self.middle = _convolutions(128, 256, 256)
        self.up = nn.ModuleList(_convolutions(3 * width, width, width) for width in (128, 64, 32))
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1))
        return self.head(x)


class SuperResolution(nn.Module):
    """In the manner of EDSR: 8 residual blocks of 64 channels and a pixel shuffle, over a bicubic resize."""

    def __init__(self) -> None:
        super().__init__()

        def convolution(inputs: int = 64, outputs: int = 64) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.head = convolution(3)
        self.blocks = nn.ModuleList(nn.Sequential(convolution(), nn.ReLU(), convolution()) for _ in range(8))
        self.tail = nn.Sequential(convolution(64, 256), nn.PixelShuffle(2), convolution(64, 3))

    def forward(self, x: Tensor) -> Any:
        y = self.head(x)
        for block in self.blocks:
            y = y + block(y)
        return self.tail(y) + F.interpolate(x, scale_factor=2, mode="bicubic")


class _Field(nn.Module):
    """A transformers model that gives one tensor."""

    def __init__(self, model: Any, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[self.field]


def _labels(count: int) -> dict[int, str]:
    return {number: str(number) for number in range(count)}


def _resnet() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    return _Field(ResNetForImageClassification(ResNetConfig(id2label=_labels(1000))), "logits")


def _segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(id2label=_labels(150), drop_path_rate=0.0, classifier_dropout_prob=0.0)
    return _Field(SegformerForSemanticSegmentation(config), "logits")


def _dinov2() -> nn.Module:
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    return _Field(Dinov2Model(config), "last_hidden_state")


def _segresnet() -> nn.Module:
    from monai.networks.nets.segresnet import SegResNet

    return SegResNet(spatial_dims=3)


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    row: tuple[int, ...]
    batches: tuple[int, ...] = (1, 8)


SUITE = {
    "U-Net": Entry(UNet, (3, 128, 128)),
    "ResNet-50": Entry(_resnet, (3, 224, 224)),
    "SegFormer-B0": Entry(_segformer, (3, 256, 256)),
    "DINOv2-small": Entry(_dinov2, (3, 224, 224)),
    "EDSR": Entry(SuperResolution, (3, 64, 64)),
    "SegResNet": Entry(_segresnet, (1, 64, 64, 64), (1, 2)),
}


def build(name: str) -> nn.Module:
    """Batch norm has the statistics of one batch, or the values would grow or fade with depth."""
    torch.manual_seed(0)
    model = SUITE[name].build()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if norms:
        for layer in norms:
            layer.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(4, *SUITE[name].row))
        for layer in norms:
            layer.momentum = 0.1
    return model.eval()
