import torch
import torch.nn.functional as F
from torch import nn


class Scaler(torch.nn.Module):
    """A pad, a convolution and a resize: it compiles in a moment."""

    def __init__(self, inputs=2):
        super().__init__()
        self.conv = torch.nn.Conv2d(inputs, 3, 3, padding=1, padding_mode="reflect")
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return F.interpolate(self.conv(x) * self.gain, scale_factor=2, mode="bilinear")


class Net(torch.nn.Module):
    """One convolution in 2 or 3 dimensions, whose zero padding makes each tile's border differ."""

    def __init__(self, inputs=3, outputs=3, rank=2, scale=1):
        super().__init__()
        self.conv, self.scale = getattr(torch.nn, f"Conv{rank}d")(inputs, outputs, 3, padding=1), scale

    def forward(self, x):
        return self.conv(x) if self.scale == 1 else F.interpolate(self.conv(x), scale_factor=self.scale)


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 2, 1)).eval()


def segmenter_bundle(export_once):
    options = {"dynamic": {"input": {0: "batch"}}, "formats": ["onnx"]}
    processing = {"input": {"fit": "resize"}, "output": {"kind": "classes"}}
    return export_once(
        "dropping/segmenter", segmenter(), torch.randn(2, 3, 8, 8), processing=processing, **options
    )
