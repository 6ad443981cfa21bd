"""Saves scikit-learn's handwritten digits as a folder of pictures: python save_digits.py FOLDER.

The data is "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from the UCI Machine
Learning Repository. scikit-learn ships 1,797 of its pictures, of 8 × 8 pixels.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPLITS = {"train": slice(640), "val": slice(640, 896), "test": slice(896, None)}
WHITE = 16


def main(root: Path) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    for split, part in SPLITS.items():
        for number in order[part]:
            (folder := root / split / NAMES[digits.target[number]]).mkdir(parents=True, exist_ok=True)
            pixels = np.rint(digits.images[number] * 255 / WHITE).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{number:04}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
