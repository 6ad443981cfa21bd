"""Draws a dataset: python draw.py FOLDER. Warm discs and cool boxes lie on a mottled ground."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE, COUNT = (256, 192), 100
COLOURS = {1: (225, 120, 60), 2: (60, 130, 215)}


def scene(random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    ground = random.normal(125, 22, (6, 8, 3)).astype(np.uint8)
    picture, mask = Image.fromarray(ground).resize(SIZE, Image.Resampling.BICUBIC), Image.new("L", SIZE)
    for kind in random.permutation([1, 2, random.integers(1, 3)]).tolist():
        centre, radius = random.uniform(0.15, 0.85, 2) * SIZE, random.uniform(20, 42)
        colour = tuple((COLOURS[kind] + random.integers(-28, 28, 3)).tolist())
        for image, fill in ((picture, colour), (mask, kind)):
            draw = ImageDraw.Draw(image)
            (draw.ellipse if kind == 1 else draw.rectangle)([*(centre - radius), *(centre + radius)], fill)
    grainy = np.asarray(picture) + random.normal(0, 14, (*SIZE[::-1], 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)), mask


if __name__ == "__main__":
    for number in range(COUNT):
        picture, mask = scene(np.random.default_rng(number))
        for image, name in ((picture, f"images/{number:03}.jpg"), (mask, f"masks/{number:03}.png")):
            (path := Path(sys.argv[1], name)).parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
