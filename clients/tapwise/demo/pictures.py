"""Generated pictures for the demonstration: a disc of one colour on a noisy ground."""

from collections.abc import Mapping

import torch


def discs(count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[count, 3, size, size] pictures, and [count, size, size] masks."""
    places = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij"))
    centres, radii = 0.25 + torch.rand(count, 2, 1, 1) / 2, 0.15 + torch.rand(count, 1, 1) / 5
    masks = (places - centres).norm(dim=1) < radii
    colour = torch.tensor([1.0, -0.5, 0.5]).view(3, 1, 1)
    return torch.randn(count, 3, size, size) + masks[:, None] * colour, masks.long()


def sketches(masks: Mapping[str, torch.Tensor]) -> list[str]:
    """Masks side by side as lines of text, under their titles. A character is twice as tall as it is wide."""
    panels = [
        [title, *("".join(".#"[value] for value in row) for row in mask[2::4, 1::2].tolist())]
        for title, mask in masks.items()
    ]
    width = max(len(line) for panel in panels for line in panel) + 3
    return ["".join(line.ljust(width) for line in lines).rstrip() for lines in zip(*panels, strict=True)]
