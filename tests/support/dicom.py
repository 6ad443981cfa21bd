"""Generated DICOM files."""

import io
import zipfile

import numpy as np
from pydicom import Dataset, uid

PATIENT = "Quixote^Dulcinea"
SERIES = uid.generate_uid()
ACROSS, DOWN = np.array([0.8, 0.6, 0]), np.array([0, 0, -1.0])


def image(values, place=0.0, photometric="MONOCHROME2", bits=12, shear=0.0, **tags):
    """`place` is along the slices' normal."""
    file = Dataset()
    file.set_pixel_data(values, photometric, bits)
    file.SOPClassUID, file.SeriesInstanceUID, file.StudyInstanceUID = uid.CTImageStorage, SERIES, SERIES
    file.PatientName, file.Modality, file.PixelSpacing = PATIENT, "CT", [0.7, 0.9]
    file.ImageOrientationPatient = [*ACROSS, *DOWN]
    position = [10, -20, 30] + place * (np.cross(ACROSS, DOWN) + shear * DOWN)
    file.ImagePositionPatient = position.round(4).tolist()
    file.update(tags)
    return file


def written(file):
    file.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def series(places=(5, 0, 7.5, 2.5), dtype=np.uint16, **options):
    random, rescale = np.random.default_rng(0), {"RescaleSlope": 2, "RescaleIntercept": -1024}
    low = -2048 * (dtype == np.int16)
    return [
        written(image(random.integers(low, low + 4096, (34, 40), dtype), place, **rescale, **options))
        for place in places
    ]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()
