import torch
import torch.nn.functional as F


class Scaler(torch.nn.Module):
    """A pad, a convolution and a resize: it compiles in a moment."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return F.interpolate(self.conv(x) * self.gain, scale_factor=2, mode="bilinear")
