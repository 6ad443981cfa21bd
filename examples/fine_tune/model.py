"""A small segmentation model. Its logits are half the picture's size, as many such models' are."""

from torch import nn


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, padding_mode="reflect", bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def build() -> nn.Module:
    upsample = nn.Upsample(scale_factor=2, mode="bicubic")
    return nn.Sequential(block(3, 16, 2), block(16, 32, 2), upsample, block(32, 16), nn.Conv2d(16, 3, 1))
