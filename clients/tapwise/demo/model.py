"""A small U-Net with reflect pads, and bilinear and bicubic resizes."""

import torch
import torch.nn.functional as F
from torch import nn


def _block(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """[N, 3, H, W] → [N, classes, H, W], for H and W that are multiples of 4."""

    def __init__(self, width: int = 8, classes: int = 2) -> None:
        super().__init__()
        self.down1, self.down2 = _block(3, width), _block(width, 2 * width)
        self.middle = _block(2 * width, 4 * width)
        self.up2, self.up1 = _block(6 * width, 2 * width), _block(3 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        full = self.down1(x)
        half = self.down2(F.max_pool2d(full, 2))
        y = self.middle(F.max_pool2d(half, 2))
        y = self.up2(torch.cat([F.interpolate(y, scale_factor=2, mode="bilinear"), half], 1))
        y = self.up1(torch.cat([F.interpolate(y, scale_factor=2, mode="bicubic"), full], 1))
        logits: torch.Tensor = self.head(y)
        return logits
