"""The recipe of new_head.yaml and all_layers.yaml in plain PyTorch: python in_pytorch.py digits.

It prints the test accuracy after each of the two stages, to compare with what `tapwise evaluate` prints.
"""

import copy
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from save_digits import NAMES
from torch import Tensor, nn
from transformers import Dinov2ForImageClassification

SIZE, BATCH, WARMUP, EPOCHS, PATIENCE = 56, 32, 10, 6, 3
MEAN, STD = (torch.tensor(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
Data = tuple[Tensor, Tensor]


def read(folder: Path) -> Data:
    files = sorted(folder.glob("*/*.png"))
    photos = [
        Image.open(file).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC) for file in files
    ]
    pixels = torch.tensor(np.stack(photos)).permute(0, 3, 1, 2).contiguous() / 255
    return (pixels - MEAN) / STD, torch.tensor([NAMES.index(file.parent.name) for file in files])


def augment(x: Tensor) -> Tensor:
    """Each picture is zoomed by 0.9 to 1.1, and turned by up to 10 degrees."""
    zoom, angle = torch.empty(len(x)).uniform_(0.9, 1.1), torch.empty(len(x)).uniform_(-10, 10).deg2rad()
    cos, sin, shift = angle.cos() / zoom, angle.sin() / zoom, torch.zeros(len(x))
    matrices = torch.stack([cos, -sin, shift, sin, cos, shift], 1).view(-1, 2, 3)
    return F.grid_sample(x, F.affine_grid(matrices, list(x.shape), align_corners=False), align_corners=False)


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    model.eval()
    found = torch.cat([model(x).logits.argmax(1) for x in data[0].split(BATCH)])
    return (found == data[1]).float().mean().item()


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> None:
    model.train()
    optimizer.zero_grad()
    F.cross_entropy(model(x).logits, labels).backward()
    optimizer.step()


def train_new_head(model: Dinov2ForImageClassification, x: Tensor, labels: Tensor) -> None:
    model.dinov2.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.classifier.parameters(), 2e-3)
    for _ in range(2):
        for rows in torch.randperm(len(x)).split(BATCH):
            step(model, optimizer, x[rows], labels[rows])


def train_all_layers(model: Dinov2ForImageClassification, x: Tensor, labels: Tensor, held: Data) -> None:
    def share_of_rate(number: int) -> float:
        progress = (number - WARMUP) / (EPOCHS * math.ceil(len(x) / BATCH) - WARMUP)
        return (number + 1) / WARMUP if number < WARMUP else (1 + math.cos(math.pi * progress)) / 2

    model.requires_grad_(True)
    groups = [{"params": model.dinov2.parameters(), "lr": 1e-5}, {"params": model.classifier.parameters()}]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)
    best, best_epoch, best_weights = 0.0, 0, {}
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            step(model, optimizer, augment(x[rows]), labels[rows])
            schedule.step()
        if (score := accuracy(model, held)) > best:
            best, best_epoch, best_weights = score, epoch, copy.deepcopy(model.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            break
    model.load_state_dict(best_weights)


def main(root: Path) -> None:
    torch.manual_seed(0)
    train, validation, test = (read(root / split) for split in ("train", "val", "test"))
    model = Dinov2ForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=len(NAMES))
    train_new_head(model, *train)
    print(f"new head: accuracy {accuracy(model, test):.4f}", flush=True)
    train_all_layers(model, *train, validation)
    print(f"all layers: accuracy {accuracy(model, test):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
