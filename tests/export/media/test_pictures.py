"""Every bit depth, polarity and container, against files that other libraries wrote or read."""

import io

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import tapwise
from tapwise_export.format import documents
from tapwise_export.media.processing import Processing
from tests.support import dicom
from tests.support.pictures import photo, saved
from tests.support.processing import unchanged

GREY, COLOUR = unchanged((1, 1, 8, 8), fit="none"), unchanged((1, 3, 8, 8), fit="none")


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def packed_tiff(values, bits, polarity, order, planar):
    """tifffile packs odd depths only with imagecodecs, so it gets the packed bytes, and then new tags."""
    stream = (values[..., None] >> np.arange(bits - 1, -1, -1) & 1).reshape(len(values), -1)
    rows = np.packbits(stream.astype(np.uint8), axis=1)
    rows = values.astype(f"{order}u2").view(np.uint8) if bits == 16 else rows
    buffer = io.BytesIO(
        tiff(rows, byteorder=order, photometric=polarity, extratags=[(285, "H", 1, planar, 0)])
    )
    with tifffile.TiffFile(buffer) as file:
        file.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        file.pages[0].tags["BitsPerSample"].overwrite(bits)
        at = file.pages[0].tags[285].offset  # tifffile leaves PlanarConfiguration, 284, out for grey
    data = bytearray(buffer.getvalue())
    data[at : at + 2] = np.array(284, f"{order}u2").tobytes()
    return bytes(data)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16])
@pytest.mark.parametrize("polarity", ["minisblack", "miniswhite"])
def test_grey_tiffs_span_black_to_white(bits, polarity):
    values = np.random.default_rng(0).integers(0, 2**bits, (6, 8))
    values[0, :2] = 0, 2**bits - 1
    expected = values / (2**bits - 1) if polarity == "minisblack" else 1 - values / (2**bits - 1)
    files = [packed_tiff(values, bits, polarity, order, planar) for order in "<>" for planar in (1, 2)]
    if bits in (8, 16):
        stored = values.astype(f"u{bits // 8}")
        files += [tiff(stored, photometric=polarity, byteorder=order, compression="zlib") for order in "<>"]
    for number, data in enumerate(files):
        assert np.abs(GREY(data).array[0] - expected).max() < 1e-6, number


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "f4"])
def test_tiffs_of_plain_numbers(dtype):
    values = np.array([[0, 1, 100], [27, 3_000_000_000 if dtype == "u4" else -100, 5]], dtype)
    rig = unchanged((1, 1, 8, 8), fit="none", window=[-(2**32), 2**32], range=[-(2**32), 2**32])
    for order in "<" if dtype == "u4" else "<>":
        for compression in (None, "zlib"):
            data = tiff(values, byteorder=order, compression=compression, photometric="minisblack")
            assert np.array_equal(rig(data).array[0], values.astype(np.float32)), (order, compression)


def test_colour_against_opencv():
    deep = np.random.default_rng(0).integers(0, 65536, (6, 9, 3), np.uint16)
    files = [cv2.imencode(suffix, deep)[1].tobytes() for suffix in (".png", ".tiff")]
    files += [tiff(deep, byteorder=">", compression=compression) for compression in (None, "zlib")]
    files += [saved(photo().quantize(2**bits), "png", bits=bits) for bits in (1, 2, 4, 8)]
    files += [saved(photo().convert(mode), "bmp") for mode in ("1", "L", "P", "RGB")]
    files += [saved(photo(), "gif"), saved(photo().convert("1")), saved(photo().convert("P"), "tiff")]
    for number, data in enumerate(files):
        theirs = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
        assert (
            np.abs(COLOUR(data).array.transpose(1, 2, 0) - theirs / np.iinfo(theirs.dtype).max).max() < 1e-6
        ), number


def test_phone_formats_are_turned_upright():
    pillow_heif.register_heif_opener()
    image, exif = photo(64, 96), Image.Exif()
    exif[0x0112] = 6
    for kind, options in (("heif", {"chroma": 444}), ("avif", {"subsampling": "4:4:4"})):
        data = saved(
            image.transpose(Image.Transpose.ROTATE_90), kind, quality=100, exif=exif.tobytes(), **options
        )
        assert np.abs(COLOUR(data).array.transpose(1, 2, 0) * 255 - image).max() < 8, kind


def test_a_thumbnail_is_no_page():
    pixels = np.array(photo())
    for pages in ([(pixels, 0), (pixels[::4, ::4], 0)], [(pixels[:40], 1), (pixels, 0)]):
        with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
            for values, kind in pages:
                file.write(values, subfiletype=kind)
        assert np.abs(COLOUR(buffer.getvalue()).array.transpose(1, 2, 0) * 255 - pixels).max() < 1e-4


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_but_no_pixels(options):
    data = saved(photo(64, 96), "jpeg", **options)
    assert np.array_equal(COLOUR(data[:-2]).array, COLOUR(data).array)
    cuts = [len(data) - 12, len(data) // 2, *[data.rfind(b"\xff\xd2")] * ("restart_marker_rows" in options)]
    for cut in cuts:
        with pytest.raises(tapwise.InputError, match="damaged or cut short"):
            COLOUR(data[:cut])


def test_dicom_with_a_tiff_header_for_a_preamble():
    file = dicom.image(values := np.array([[0, 4095], [1000, 7]], np.uint16), photometric="MONOCHROME1")
    file.preamble = b"II*\0".ljust(128, b"\0")
    assert np.abs(GREY(dicom.written(file)).array[0] - (1 - values / 4095)).max() < 1e-6


def test_names_stay_as_typed_and_keys_come_once(tmp_path):
    path = tmp_path / "processing.yaml"
    names = ["007", "010", "1_000", "12:30", "1.10", "no", "null", "2020-01-01", "5"]
    for listed in (
        f"[{', '.join(names)}]",
        f"{{{', '.join(f'{n}: {name}' for n, name in enumerate(names[:6]))}}}",
    ):
        path.write_text(f"input: {{size: 010}}\noutput: {{Classes: {listed}}}")
        processing = Processing.from_json(documents.read(path))
        assert (list(processing.output.classes), processing.input.size) == (
            names[: listed.count(",") + 1],
            (10,),
        )
    for text in ("input: {mean: 1, Mean: 2}", "input: {color: rgb, colour: bgr}", "input: {}\nInput: {}"):
        path.write_text(text)
        with pytest.raises(tapwise.InputError, match="is given twice"):
            Processing.from_json(documents.read(path))
