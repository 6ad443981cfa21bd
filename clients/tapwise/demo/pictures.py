"""Generated pictures for the demonstration: a disc of one colour on a noisy ground."""

import torch


def discs(count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[count, 3, size, size] pictures, and [count, size, size] masks."""
    places = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij"))
    centres, radii = 0.25 + torch.rand(count, 2, 1, 1) / 2, 0.15 + torch.rand(count, 1, 1) / 5
    masks = (places - centres).norm(dim=1) < radii
    colour = torch.tensor([1.0, -0.5, 0.5]).view(3, 1, 1)
    return torch.randn(count, 3, size, size) + masks[:, None] * colour, masks.long()
