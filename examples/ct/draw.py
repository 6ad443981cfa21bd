"""Draws a synthetic CT series: python draw.py FOLDER. A ball of bone lies in a cylinder of soft tissue."""

import sys
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

SIDE, SLICES = 160, 40
PIXEL_MM, SLICE_MM = 0.8, 2.5
BODY_RADIUS_MM, BALL_RADIUS_MM = 55, 25
AIR, SOFT_TISSUE, BONE = -1000, 40, 700  # Hounsfield units
INTERCEPT = -1024


def phantom() -> np.ndarray:
    """Hounsfield units, as [slice, row, column]."""
    z, y, x = np.ogrid[:SLICES, :SIDE, :SIDE]
    z, y, x = (z - SLICES / 2) * SLICE_MM, (y - SIDE / 2) * PIXEL_MM, (x - SIDE / 2) * PIXEL_MM
    body = np.where(x**2 + y**2 < BODY_RADIUS_MM**2, SOFT_TISSUE, AIR)
    volume = np.where((x - 15) ** 2 + y**2 + z**2 < BALL_RADIUS_MM**2, BONE, body)
    return (volume + np.random.default_rng(0).normal(0, 20, volume.shape)).clip(INTERCEPT)


def write_series(volume: np.ndarray, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    study, series = uid.generate_uid(), uid.generate_uid()
    for number, pixels in enumerate(volume):
        file = Dataset()
        file.set_pixel_data((pixels - INTERCEPT).astype(np.uint16), "MONOCHROME2", 12)
        file.SOPClassUID, file.Modality = uid.CTImageStorage, "CT"
        file.StudyInstanceUID, file.SeriesInstanceUID = study, series
        file.RescaleSlope, file.RescaleIntercept = 1, INTERCEPT
        file.PixelSpacing = [PIXEL_MM, PIXEL_MM]
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.ImagePositionPatient = [0, 0, number * SLICE_MM]
        file.save_as(folder / f"{number:03}.dcm", enforce_file_format=True)


if __name__ == "__main__":
    write_series(phantom(), Path(sys.argv[1]))
    print(f"Wrote {SLICES} slices of {SIDE}×{SIDE} pixels to {sys.argv[1]}")
