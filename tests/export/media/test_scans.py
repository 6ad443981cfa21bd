"""Raw scans, against MONAI's transforms and SimpleITK's reader."""

import gzip
import io
import sys

import gdcm
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from monai import transforms
from monai.data import MetaTensor

import tapwise
from tests.support import dicom
from tests.support.pictures import AFFINE, nifti, photo, saved, scan
from tests.support.processing import Around, unchanged

RAW = {"fit": "none", "range": [0, 1]}


def in_monai(volume):
    values = volume.get_fdata(dtype=np.float32).reshape(*volume.shape[:3], -1)
    return MetaTensor(np.moveaxis(values, -1, 0), affine=torch.tensor(volume.affine))


@pytest.mark.parametrize("fit", ["tile", "pad"])
@pytest.mark.parametrize("spacing", [(1.5, 1.1, 2.0), (0.5, 1.0, 4.0)])
def test_spacing_there_and_back(spacing, fit):
    volume = nifti(scan(21, 30, 11, 3).to_bytes())
    steps = transforms.Compose(
        [
            transforms.Orientation("SAL"),
            transforms.Spacing(spacing),
            transforms.ScaleIntensityRange(-900, 900, 0, 1, True),
        ]
    )
    spaced = steps(in_monai(volume))
    options = {"orientation": "SAL", "spacing": spacing, "window": [-900, 900], "fit": fit}
    assert (
        np.abs(unchanged((1, 3, 8, 8, 8), **options)(volume.to_bytes()).array - spaced.numpy()).max() < 1e-5
    )
    logits = steps.inverse(spaced).numpy()
    result = nifti(unchanged((1, 3, 8, 8, 8), "classes", **options)(volume.to_bytes()).encode())
    assert np.array_equal(result.affine, volume.affine)
    assert (logits.max(0) - np.take_along_axis(logits, np.asarray(result.dataobj, int)[None], 0)).max() < 1e-5
    with pytest.raises(tapwise.InputError, match="the processing has a spacing, and it gives none"):
        unchanged((1, 3, 8, 8, 8), **options)(volume.get_fdata())


def test_intensities():
    values = np.random.default_rng(0).gamma(2, 100, (9, 10, 11, 2)).astype(np.float32) * [1, 5]
    values[:4] = 0
    volume, percentiles = nibabel.Nifti1Image(values, AFFINE), transforms.ScaleIntensityRangePercentiles
    x, zscore = in_monai(volume), transforms.NormalizeIntensity
    by_channel = torch.cat(
        [transforms.ScaleIntensityRange(20, 300, 0, 1, True)(x[:1]), percentiles(50, 99, 0, 1, True)(x[1:])]
    )
    for options, expected in (
        ({"normalize": "zscore"}, zscore(channel_wise=True)(x.clone())),
        ({"normalize": "Z-score", "nonzero": True}, zscore(nonzero=True, channel_wise=True)(x.clone())),
        (
            {"window": ["60%", "99.5%"], "range": [-1, 1]},
            percentiles(60, 99.5, -1, 1, True, channel_wise=True)(x),
        ),
        ({"window": [[20, 300], ["50%", "99%"]]}, by_channel),
        (
            {"window": [[20, 300], ["50%", "99%"]], "normalize": "zscore", "nonzero": True},
            zscore(nonzero=True, channel_wise=True)(by_channel.clone()),
        ),
    ):
        ours = unchanged((1, 2, 8, 8, 8), **RAW | options)(volume.to_bytes()).array
        assert np.abs(ours - expected.numpy()).max() < 1e-5, options
    restored = unchanged((1, 2, 8, 8, 8), "image", fit="none", normalize="zscore")(volume.to_bytes()).array
    assert np.abs(restored - values).max() < 1e-3
    assert not unchanged((1, 1, 8, 8, 8), normalize="zscore", nonzero=True)(np.zeros((8, 8, 8))).array.any()


def test_modalities_in_separate_files(tmp_path):
    whole, rig = scan(8, 9, 10, 2), unchanged((1, 2, 8, 8, 8), **RAW)
    (source := tmp_path / "in").mkdir()
    for number in (1, 0):
        nibabel.save(whole.slicer[..., number], source / f"a_{number:04}.nii.gz")
        nibabel.save(whole, source / f"frame_{number:04}.nii.gz")
        nibabel.save(whole.slicer[number:, ..., number], source / f"cut_{number:04}.nii")
    nibabel.save(whole.slicer[..., 1], source / "half_0001.nii")
    summary = rig.files(source, tmp_path / "out")
    assert [path.name for path in summary.written] == ["a.npy", "frame_0000.npy", "frame_0001.npy"]
    rig.files(source / "a_0001.nii.gz", tmp_path / "one.npy")
    for path in (*summary.written, tmp_path / "one.npy"):
        assert np.array_equal(np.load(path), np.moveaxis(whole.get_fdata(), -1, 0))
    assert "channel 1 has the size 7×9×10" in summary.failed[source / "cut_0000.nii"]
    assert "as half_0000 to _0001, and there is _0001" in summary.failed[source / "half_0001.nii"]
    with pytest.raises(tapwise.InputError, match="these are colour pictures"):
        unchanged((1, 3, 8, 8))([saved(photo())] * 3)
    with pytest.raises(tapwise.InputError, match="another affine"):
        rig([scan(8, 8, 8).to_bytes(), nibabel.Nifti1Image(np.zeros((8, 8, 8)), np.eye(4)).to_bytes()])


def compressed(path, syntax):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    assert reader.Read()
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()


@pytest.mark.parametrize(
    ("syntax", "options"),
    [(None, {"photometric": "MONOCHROME1"}), (None, {"dtype": np.int16}), ("ImplicitVRLittleEndian", {})]
    + [
        (name, {})
        for name in ("JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless")
    ],
)
def test_a_series_as_simpleitk_reads_it(tmp_path, syntax, options):
    (folder := tmp_path / "study" / "ct").mkdir(parents=True)
    for number, data in enumerate(dicom.series(**options)):
        (folder / f"IM{number}").write_bytes(data)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)
    for path in folder.iterdir() if syntax else ():
        compressed(path, syntax)
    files = {f"ct/{path.name}": path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "study" / "packed.zip").write_bytes(
        dicom.zipped(files | {"README.txt": b"", "__MACOSX/._a": b""})
    )
    rig = unchanged((1, 1, 8, 8, 8), "image", fit="none", orientation="RAS")
    written = (
        rig.files(tmp_path / "study", tmp_path / "out").written
        + rig.files(folder, tmp_path / "a.nii.gz").written
    )
    assert [path.name for path in written] == ["ct.nii.gz", "packed.nii.gz", "a.nii.gz"]
    for path in written:
        ours = sitk.ReadImage(path)
        assert np.array_equal(sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs))
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(ours, part)() == pytest.approx(getattr(theirs, part)(), abs=1e-4)
        assert b"Quixote" not in gzip.decompress(path.read_bytes())


def test_frames_of_one_file_are_a_series():
    rig, slices = (
        unchanged((1, 1, 8, 8, 8), **RAW),
        [pydicom.dcmread(io.BytesIO(data)) for data in dicom.series()],
    )
    file = dicom.image(
        np.stack([each.pixel_array for each in slices]), RescaleSlope=2, RescaleIntercept=-1024
    )
    file.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in slices]
    for group, each in zip(file.PerFrameFunctionalGroupsSequence, slices, strict=True):
        group.PlanePositionSequence = [each[0x00200032:0x00200033]]
    assert np.array_equal(rig(dicom.written(file)).array, rig(dicom.series()).array)


def test_a_series_that_is_no_even_volume(caplog, monkeypatch):
    rig, good = unchanged((1, 1, 8, 8, 8), **RAW), dicom.series()
    for files, cause in (
        (dicom.series((0, 2, 4, 8, 10)), "a gap of 4 mm after slice 3, where most are 2 mm"),
        (dicom.series(shear=0.2), "gantry tilt of 11.3°"),
        (good + dicom.series((10,), SeriesInstanceUID="1.2.3"), "mixes 2 DICOM series"),
        (
            good + dicom.series((10,), ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
            "differ in ImageOrientation",
        ),
        (good + good[:1], "1 of its 5 slices lie where another does"),
        ([*good[1:], good[0][:-99]], "damaged or cut short"),
    ):
        with pytest.raises(tapwise.InputError, match=cause) as caught:
            rig(dicom.zipped({f"Quixote/{number}": data for number, data in enumerate(files)}))
        assert "Quixote" not in str(caught.value) + caplog.text
    with pytest.raises(tapwise.InputError, match="Give the processing a window"):
        unchanged((1, 3, 8, 8))(good[0])
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(tapwise.InputError, match="its `medical` extra"):
        rig(good)


def test_a_slice_in_three_windows():
    windows = [[-1000, 0], [0, 80], [-200, 2000]]
    rig = Around(lambda x: x, {"x": (1, 3, 34, 40)}, {"y": (1, 3, 34, 40)}, input={"window": windows})
    units = pydicom.dcmread(io.BytesIO(data := dicom.series()[0])).pixel_array * 2.0 - 1024
    assert np.abs(rig(data).array - [np.interp(units, ends, [0, 1]) for ends in windows]).max() < 1e-6
