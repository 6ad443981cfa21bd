"""A model of kornia's functions. It is apart, so that it can be unpickled with no import of Tapwise's."""

import torch
from kornia.filters import gaussian_blur2d
from kornia.geometry.transform import build_pyramid


class BlurAndPyramid(torch.nn.Module):
    def forward(self, x):
        return build_pyramid(gaussian_blur2d(x, (5, 5), (1.5, 1.5)), 3)
