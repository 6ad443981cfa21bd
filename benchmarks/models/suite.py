"""The models, with random weights and no dropout, so that every contender's results can be compared."""

from collections.abc import Callable
from functools import partial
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
    """A library's model that takes `x`, and gives one tensor."""

    def __init__(self, model: Any, field: str | slice) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[self.field]


def _from_transformers(config: str, model: str, field: str = "logits", **settings: Any) -> nn.Module:
    import transformers

    made = getattr(transformers, f"{config}{model}")(getattr(transformers, f"{config}Config")(**settings))
    for layer in made.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.p = 0.0
    return _Field(made, field)


def _from_monai(name: str, **settings: Any) -> nn.Module:
    from monai.networks import nets

    model: nn.Module = getattr(nets, name)(**settings)
    return model


def _classifier(config: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(_from_transformers, config, "ForImageClassification", num_labels=1000, **settings)


def _segmenter(config: str, classes: int, **settings: Any) -> Callable[[], nn.Module]:
    return partial(_from_transformers, config, "ForSemanticSegmentation", num_labels=classes, **settings)


def _efficientnet() -> nn.Module:
    from monai.networks.nets.efficientnet import EfficientNetBN, MBConvBlock

    model = EfficientNetBN("efficientnet-b0", pretrained=False)
    model._dropout.p = 0.0
    for block in model.modules():
        if isinstance(block, MBConvBlock):
            block.drop_connect_rate = 0.0
    model.set_swish(memory_efficient=False)
    return _Field(model, slice(None))


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    row: tuple[int, ...]
    batches: tuple[int, ...] = (1, 8)


_DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
_DYNUNET = {
    "kernel_size": [3] * 4,
    "strides": [1, 2, 2, 2],
    "upsample_kernel_size": [2] * 3,
    "filters": [16, 32, 64, 128],
}
_IN_3D = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}
_IN_2D = {"spatial_dims": 2, "in_channels": 3, "out_channels": 1000}

SUITE = {
    "U-Net": Entry(UNet, (3, 128, 128)),
    "ResNet-50": Entry(_classifier("ResNet"), (3, 224, 224)),
    "SegFormer-B0": Entry(_segmenter("Segformer", 150, drop_path_rate=0.0), (3, 256, 256)),
    "DINOv2-small": Entry(
        partial(_from_transformers, "Dinov2", "Model", "last_hidden_state", **_DINOV2), (3, 224, 224)
    ),
    "EDSR": Entry(SuperResolution, (3, 64, 64)),
    "SegResNet": Entry(partial(_from_monai, "SegResNet", spatial_dims=3), (1, 64, 64, 64), (1, 2)),
    "EfficientNet-B0": Entry(_efficientnet, (3, 225, 225)),
    "ConvNeXt-T": Entry(_classifier("ConvNext"), (3, 200, 232)),
    "DenseNet-121": Entry(partial(_from_monai, "DenseNet121", **_IN_2D), (3, 197, 213)),
    "DeepLabV3": Entry(_segmenter("MobileViT", 21, output_stride=16), (3, 256, 320)),
    # torch.onnx.export fails on its fused attention.
    "Swin-T": Entry(_classifier("Swin", drop_path_rate=0.0, attn_implementation="eager"), (3, 224, 224)),
    "DynUNet": Entry(partial(_from_monai, "DynUNet", **_IN_3D, **_DYNUNET), (1, 40, 56, 72), (1, 2)),
    "RegNet-Y": Entry(_classifier("RegNet"), (3, 193, 225)),
    "MobileNetV2": Entry(_classifier("MobileNetV2"), (3, 209, 241)),
    "GLPN": Entry(
        partial(_from_transformers, "GLPN", "ForDepthEstimation", "predicted_depth", drop_path_rate=0.0),
        (3, 224, 288),
    ),
    "Attention U-Net": Entry(
        partial(
            _from_monai,
            "AttentionUnet",
            **_IN_2D | {"out_channels": 5},
            channels=(24, 48, 96, 192),
            strides=(2, 2, 2),
        ),
        (3, 168, 200),
    ),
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
