"""A stand-in for a 3-d segmentation network. It is not trained, and is of no use on a patient's scan.

It smooths the scan, and gives each voxel the class whose usual density is nearest to the voxel's own.
"""

import torch
from torch import nn

DENSITIES = [-1000, 40, 700]  # of air, soft tissue and bone, in Hounsfield units


def build() -> nn.Module:
    centres = (torch.tensor(DENSITIES) + 1000) / 2000  # as the processing's window scales them
    layer = nn.Conv3d(1, len(centres), 3, padding=1, padding_mode="replicate")
    # The nearest centre c to a local mean x is the one with the largest 2cx - c².
    with torch.no_grad():
        layer.weight.copy_(2 * centres.view(-1, 1, 1, 1, 1) / 27)
        layer.bias.copy_(-(centres**2))
    return layer
