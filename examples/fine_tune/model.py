"""A small segmentation model. Its logits are half the picture's size, as many such models' are."""

from collections import OrderedDict

from torch import nn


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, padding_mode="reflect", bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def build(num_classes: int = 21) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            encoder=nn.Sequential(block(3, 16, 2), block(16, 32, 2)),
            decoder=nn.Sequential(nn.Upsample(scale_factor=2, mode="bicubic"), block(32, 16)),
            classifier=nn.Conv2d(16, num_classes, 1),
        )
    )
