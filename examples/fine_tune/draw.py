"""Draws a dataset in the layout of Pascal VOC: python draw.py FOLDER.

Warm discs and cool boxes lie on a mottled ground. As in VOC, a mask is a palette PNG, in which 255 marks
the outline of each object and does not count.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE, OUTLINE = (256, 192), 255
SPLITS = {"train": range(80), "val": range(80, 100)}
COLOURS = {1: (225, 120, 60), 2: (60, 130, 215)}
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[224, 224, 192] * 253]


def scene(random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    ground = random.normal(125, 22, (6, 8, 3)).astype(np.uint8)
    picture, mask = Image.fromarray(ground).resize(SIZE, Image.Resampling.BICUBIC), Image.new("L", SIZE)
    for kind in random.permutation([1, 2, random.integers(1, 3)]).tolist():
        centre, radius = random.uniform(0.15, 0.85, 2) * SIZE, random.uniform(20, 42)
        colour = tuple((COLOURS[kind] + random.integers(-28, 28, 3)).tolist())
        for image, fill, outline in ((picture, colour, None), (mask, kind, OUTLINE)):
            draw = ImageDraw.Draw(image)
            shape = draw.ellipse if kind == 1 else draw.rectangle
            shape([*(centre - radius), *(centre + radius)], fill, outline)
    mask.putpalette(PALETTE)
    grainy = np.asarray(picture) + random.normal(0, 14, (*SIZE[::-1], 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)), mask


def main(root: Path) -> None:
    photos, masks, lists = (
        root / name for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation")
    )
    for folder in (photos, masks, lists):
        folder.mkdir(parents=True, exist_ok=True)
    for split, numbers in SPLITS.items():
        (lists / f"{split}.txt").write_text("".join(f"{number:03}\n" for number in numbers))
        for number in numbers:
            picture, mask = scene(np.random.default_rng(number))
            picture.save(photos / f"{number:03}.jpg")
            mask.save(masks / f"{number:03}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
