"""Files through `processing`, against Pillow, PyTorch and MONAI."""

import gzip
import io
import json
import struct
import tracemalloc
import zlib
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from PIL import Image

import tapwise
from tapwise_export.errors import TooLargeError
from tapwise_export.format import documents
from tapwise_export.media import folders, inference
from tapwise_export.media.codecs import photos
from tapwise_export.media.codecs.decoding import decode
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.processing import Input, Processing
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.ir.graph import Graph, TensorSpec
from tests.support.models import Net
from tests.support.pictures import AFFINE, nifti, opened, photo, saved, scan, sideways
from tests.support.references import noise

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Rig:
    """The processing around a PyTorch module itself, with the signature that its export would have."""

    def __init__(self, model, size, kind="tensor", output=(), guards=(), **spec):
        self.model, self.calls = model, []
        axes, channels = ["depth", "height", "width"][-len(size) :], model.conv.in_channels
        scaled = [("trunc", ("mul", axis, model.scale)) for axis in axes]
        x = TensorSpec("x", FLOAT32, ("batch", channels, *axes))
        y = TensorSpec("output", FLOAT32, ("batch", model.conv.out_channels, *scaled))
        processing = Processing.from_json({"input": spec, "output": {"kind": kind, **dict(output)}})
        graph = Graph((x,), (y,), guards, (), {}, (), ())
        self.spec = ProcessingSpec.of(processing, graph, {"batch": 2, **dict(zip(axes, size, strict=True))})

    def run(self, inputs):
        self.calls.append(inputs["x"])
        return {"output": self.model(torch.tensor(inputs["x"])).detach().numpy()}

    def __call__(self, data):
        return inference.predict(preprocess(self.spec, data, "it"), self.run)


def tensor(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255


def resized(logits, height, width):
    return F.interpolate(logits.detach(), (height, width), mode="bilinear")[0]


def decoded(data, color="rgb", limit=10**6):
    picture = decode(data, "f", Input(color=color, size=(8, 8)), {"gray": 1, "rgb": 3}[color], limit)
    return picture.values / picture.white * 255


def deep_png(values, color_type):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, color_type, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def test_one_picture_however_it_is_saved():
    image = photo().quantize(200).convert("RGB")
    pixels = np.array(image)
    exact = [saved(image), saved(image, "webp", lossless=True), saved(image, "tiff", compression="tiff_lzw")]
    exact += [
        saved(image.convert("RGBA")),
        saved(image.convert("CMYK"), "tiff"),
        saved(photo().quantize(200)),
    ]
    exact += [sideways(image, "png"), sideways(image, "tiff"), sideways(image, "webp", lossless=True)]
    exact += [
        deep_png(pixels.astype(int) * 257, 2),
        npy(pixels),
        npy(np.asfortranarray(pixels.transpose(2, 0, 1))),
    ]
    for number, data in enumerate([*exact, npy((pixels / 255).astype(">f8"))]):
        assert np.abs(decoded(data) - pixels).max() < 1e-4, number
    lossy = {"quality": 100, "subsampling": 0}
    extras = saved(image, "mpo", save_all=True, append_images=[photo(9, 9)], **lossy)
    for data in (sideways(image, **lossy), saved(image.convert("CMYK"), "jpeg", **lossy), extras):
        assert np.abs(decoded(data) - pixels).max() < 6
    grey = np.array(image.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    for data in (
        saved(image.convert("L")),
        saved(image.convert("LA")),
        saved(deep),
        saved(deep, "tiff"),
        npy(grey),
    ):
        assert np.abs(decoded(data) - grey[..., None]).max() < 1e-9
    assert np.abs(decoded(saved(image), "gray")[..., 0] - grey).max() < 1e-9


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_every_one_of_16_bits_is_read(color_type, channels):
    values = np.random.default_rng(0).integers(0, 65536, (5, 7, channels))
    expected = values[..., :3] if channels > 2 else values[..., :1]
    assert np.abs(decoded(deep_png(values, color_type)) * 257 - expected).max() < 1e-6


def test_bad_files_are_named():
    image, volume = photo(200, 200), gzip.compress(scan(9, 9, 9).to_bytes())
    cases = [(saved(image, kind)[:-900], "damaged or cut short") for kind in ("jpeg", "png", "webp", "tiff")]
    cases += [
        (npy(np.array(image))[:-3], "damaged or cut short"),
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic", "damaged or cut short"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isomavc1", "it is a video"),
        (b"%PDF-1.4", "of an unknown format; expected JPEG"),
        (saved(image, "tiff", save_all=True, append_images=[image]), "2 frames or pages"),
        (npy(np.full((8, 8), np.nan)), "NaN"),
        (npy(np.zeros((8, 8, 8))), r"its shape is \[8, 8, 8\]"),
        (npy(np.array([{}])), "Python objects"),
        (volume, "it is a volume"),
        (npy(np.array(image, np.int64)), "int64, which says nothing of what white is"),
        (saved(Image.new("I", (8, 8)), "tiff"), "int32, which says nothing"),
        (saved(image, "tiff", tiffinfo={284: 2}).replace(b"\x08\0" * 3, b"\x10\0" * 3, 1), "separate planes"),
        (saved(Image.new("1", (2000, 600))), "2000×600 is over the limit of 1,000,000 pixels"),
    ]
    for data, cause in cases:
        with pytest.raises(tapwise.TapwiseError, match=f"^f: .*{cause}"):
            decoded(data)
    rig, huge = Rig(Net(1, 2, 3), (8, 8, 8), "classes", fit="tile"), scan(2, 2, 2)
    huge.header.set_data_shape((9000, 9000, 9000))
    cases = [
        (volume[:-200], "cut short"),
        (volume[:-8] + bytes(8), "damaged"),
        (saved(image), "it is a picture"),
    ]
    cases += [
        (huge.header.binaryblock + bytes(99), "is over the limit"),
        (scan(8, 8, 8, 2).to_bytes(), "2 channels"),
    ]
    for data, cause in cases:
        with pytest.raises(tapwise.TapwiseError, match=f"^it: .*{cause}"):
            rig(data)


@pytest.mark.parametrize("sides", [(45, 70), (9, 13), (1, 1), (900, 1300)])
def test_logits_are_resized_before_the_argmax(sides):
    rig, image = Rig(Net(3, 5, scale=0.5), (32, 48), "classes", mean=MEAN, std=STD), photo(*sides)
    mask = opened(rig(saved(image)).encode())
    x = tensor(image.resize((48, 32), Image.Resampling.BILINEAR))
    x = (x - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    assert np.abs(rig.calls[0] - x.numpy()).max() < 1e-6
    assert (mask.mode, mask.size, mask.getpalette()[3:9]) == ("P", image.size, [128, 0, 0, 0, 128, 0])
    assert (np.array(mask) != resized(rig.model(x), *sides).argmax(0).numpy()).mean() < 2e-5


def test_full_size_logits_are_never_held():
    rig, data = Rig(Net(3, 60), (16, 16), "classes"), saved(photo(1200, 1600), "jpeg")
    tracemalloc.start()
    try:
        assert rig(data).array.shape == (1200, 1600)
        assert tracemalloc.get_traced_memory()[1] < 60 * 1200 * 1600 * 4 / 3
    finally:
        tracemalloc.stop()


def test_letterbox_crop_and_pad():
    model, image = Net(3, 1), photo(40, 80)
    half = image.resize((32, 16), Image.Resampling.BILINEAR)
    boxed = Rig(model, (32, 32), "depth", fit="letterbox", fill=0.5, color="bgr")(saved(image)).array
    expected = model(F.pad(tensor(half).flip(1), (0, 0, 8, 8), value=0.5))[..., 8:24, :]
    assert np.abs(boxed - resized(expected, 40, 80)[0].numpy()).max() < 1e-5

    cropped = Rig(model, (16, 16), "depth", fit="crop")(saved(image)).array
    assert np.abs(cropped[:, 20:60] - resized(model(tensor(half)[..., 8:24]), 40, 40)[0].numpy()).max() < 1e-5
    assert np.isnan(np.delete(cropped, range(20, 60), 1)).all()

    multiples = tuple(("eq", ("mod", axis, 16), 0) for axis in ("height", "width"))
    rig = Rig(Net(3, 1, scale=0.25), (16, 16), "mask", guards=multiples, fit="pad", pad_mode="reflect")
    mask = opened(rig(saved(image := photo(37, 50))).encode())
    expected = resized(rig.model(F.pad(tensor(image), (0, 14, 0, 11), "reflect")), 48, 64)[0, :37, :50]
    assert (np.array(mask) == (expected.sigmoid() > 0.5).numpy() * 255).all()
    with pytest.raises(
        tapwise.GuardError, match=r"it: with the fit none, .* Nearest valid sizes: height=32 or 48"
    ):
        Rig(model, (16, 16), "mask", guards=multiples, fit="none")(saved(image))


def test_depth_as_16_bits_and_as_floats():
    depth = Rig(Net(3, 1), (16, 16), "depth")(saved(photo()))
    png = opened(depth.encode("png"))
    restored = np.array(png) / float(png.info["scale"]) + float(png.info["offset"])
    assert (png.mode, np.abs(restored - depth.array).max() < np.ptp(depth.array) / 65000) == ("I;16", True)
    assert (np.array(opened(depth.encode("tif"))) == depth.array).all()
    metres = replace(depth, array=np.float32([[0.5, 12.3456]]), spec=replace(depth.spec, scale=1000))
    assert np.array(opened(metres.encode())).tolist() == [[500, 12346]]
    with pytest.raises(tapwise.InputError, match="do not fit 16 bits"):
        replace(metres, array=metres.array * 10).encode()
    with pytest.raises(tapwise.InputError, match="cannot be written as jpeg"):
        depth.encode("jpg")


@pytest.mark.parametrize("blend", ["constant", "gaussian"])
@pytest.mark.parametrize(
    ("sides", "tile", "overlap", "scale"),
    [
        ((45, 70), (16, 24), 0.25, 1),
        ((45, 70), (16, 16), (0.5, 0), 4),
        ((44, 72), (16, 16), 0.25, 0.5),
        ((45, 71), (16, 16), 0.3, 0.25),
        ((11, 40), (16, 16), 0.75, 2),
        ((20, 5, 23), (8, 8, 8), 0.5, 1),
        ((9, 17, 8), (8, 8, 8), 0.25, 2),
    ],
)
def test_tiles_match_monai(sides, tile, overlap, scale, blend):
    rig = Rig(Net(2, 3, len(tile), scale), tile, fit="tile", overlap=overlap, blend=blend, batch=3)
    x = noise(2, *sides)
    ours = rig(x).array
    with torch.no_grad():
        theirs = sliding_window_inference(torch.tensor(x)[None], tile, 3, rig.model, overlap, blend)[
            0
        ].numpy()
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() < 1e-5
    assert {call.shape for call in rig.calls} == {(3, 2, *tile)}


def test_tiled_logits_of_half_the_size_are_resized():
    rig = Rig(Net(3, 4, scale=0.5), (16, 16), "classes", fit="tile")
    logits = sliding_window_inference(tensor(image := photo(44, 72)), 16, 1, rig.model)
    assert (rig(saved(image)).array == resized(logits, 44, 72).argmax(0).numpy()).all()


def test_super_resolution_keeps_the_depth_of_its_input():
    rig = Rig(Net(scale=4), (16, 16), "image", fit="tile", range=[-1, 1], color="bgr")
    x = tensor(image := photo(20, 30)).flip(1) * 2 - 1
    expected = ((sliding_window_inference(x, 16, 1, rig.model).detach()[0].flip(0) + 1) / 2).clip(0, 1)
    for white, data in ((255, saved(image)), (65535, deep_png(np.array(image, int) * 257, 2))):
        error = decoded(rig(data).encode()) / 255 - expected.permute(1, 2, 0).numpy()
        assert np.abs(error).max() < 0.52 / white
    with pytest.raises(TooLargeError, match="its result would be over"):
        preprocess(rig.spec, saved(image), "it", max_pixels=1000)


@pytest.mark.parametrize("channels", [3, 4])
def test_every_one_of_16_bits_is_written(channels):
    values = np.random.default_rng(0).integers(0, 65536, (5, channels, 7), np.uint16).transpose(0, 2, 1)
    data = photos.write_pixels(values, "png")
    assert np.array_equal(opened(data), values >> 8)
    assert np.array_equal(photos.read(data, "png", "rgba"[:channels], 100).values, values)


def test_a_label_volume_keeps_its_geometry_in_any_orientation():
    rig = Rig(Net(1, 4, 3), (8, 8, 8), "classes", fit="tile", window=[-200, 300], orientation="RAS")
    volume = scan(20, 13, 9)
    volume.set_qform(AFFINE, 1)
    volume.header.set_xyzt_units("mm")
    result = nifti(rig(gzip.compress(volume.to_bytes())).encode())
    assert (result.shape, result.get_data_dtype(), result.header.get_xyzt_units()[0]) == (
        volume.shape,
        "uint8",
        "mm",
    )
    assert np.array_equal(result.affine, nifti(volume.to_bytes()).affine)
    assert np.allclose(result.get_qform(coded=True)[0], AFFINE, atol=1e-5)
    upright = nibabel.as_closest_canonical(volume)
    x = (torch.tensor(upright.get_fdata(dtype=np.float32).copy()).clip(-200, 300) + 200) / 500
    expected = sliding_window_inference(x[None, None], 8, 1, rig.model)[0].argmax(0).numpy()
    assert (nibabel.as_closest_canonical(result).get_fdata() == expected).all()
    halved = nibabel.Nifti2Image(np.asarray(upright.dataobj, np.int32)[..., None] * 2 + 10, upright.affine)
    halved.header.set_slope_inter(0.5, -5)
    assert (rig(halved.to_bytes()).array == expected).all()

    odd = scan(8, 8, 8)
    odd.header["xyzt_units"], odd.header["qform_code"], odd.header["quatern_b"] = 58, 1, 1.01
    assert np.allclose(
        nifti(
            rig(
                odd.header.binaryblock[:108]
                + struct.pack("<f", 352)
                + odd.header.binaryblock[112:]
                + bytes(1028)
            ).encode()
        ).affine,
        AFFINE,
    )

    finer = nifti(Rig(Net(1, 1, 3, 2), (8, 8, 8), "image", fit="tile")(volume.to_bytes()).encode("nii"))
    assert finer.shape == (40, 26, 18)
    assert np.allclose(finer.affine @ [-0.5, -0.5, -0.5, 1], AFFINE @ [-0.5, -0.5, -0.5, 1], atol=1e-4)


def test_a_folder(tmp_path):
    rig, source = Rig(Net(), (16, 16), "classes"), tmp_path / "photos"
    files = {
        "a.JPG": saved(photo(), "jpeg"),
        "a.png": saved(photo(9, 9)),
        "trip/b 1.2.webp": saved(photo(), "webp"),
    }
    files |= {
        "cut.png": saved(photo())[:200],
        "c.heic": b"\0\0\0\x18ftypheic",
        "notes.txt": b"",
        "._a.JPG": b"",
    }
    for name, data in files.items():
        (source / name).parent.mkdir(exist_ok=True, parents=True)
        (source / name).write_bytes(data)

    def run(output=source / "masks", force=False):
        items, summary = folders.plan(source, output, rig.spec.formats, None, force, rig.spec.takes)
        return folders.work(items, summary, inference.stages(rig.spec, rig.run, 10**6), lambda *_: None)

    first = run()
    assert [str(p.relative_to(source / "masks")) for p in first.written] == [
        "a.JPG.png",
        "a.png.png",
        "trip/b 1.2.png",
    ]
    assert ([path.name for path in first.failed], first.ignored) == (
        ["c.heic", "cut.png"],
        [source / "notes.txt"],
    )
    assert Image.open(first.written[1]).size == (9, 9)
    first.written[0].unlink()
    assert ((again := run()).written, len(again.skipped), len(run(force=True).written)) == (
        first.written[:1],
        2,
        3,
    )
    with pytest.raises(tapwise.InputError, match="must be another folder"):
        run(source)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"fit": "stretch"}, "processing.input.fit: should be 'resize', 'crop'"),
        ({"maen": 1}, "Did you mean 'mean'"),
        ({"fit:tile": None}, "fit:tile is not a known field"),
        ({"classes": ["a"]}, "Did you mean 'output.classes'"),
        ({"Fill": True}, "fill: should not be true or false"),
        ({"mean": [1, 2]}, "expected one value, or 3"),
        ({"std": [1, 0, 1]}, "std.1: expected a number above 0"),
        ({"overlap": 25}, "such as 0.25"),
        ({"color": "grey"}, "color is gray, but the model takes 3 channels"),
        ({"kind": "depth"}, "depth has one channel"),
        ({"kind": "classes", "output": {"classes": ["a", "b"]}}, "it has 3 classes, and 2 are named"),
        ({"kind": "classes", "output": {"classes": ["a", False, "c"]}}, 'quote "no"'),
    ],
)
def test_bad_processing(given, cause):
    with pytest.raises(tapwise.InputError, match=cause):
        Rig(Net(), (16, 16), **given)


def test_processing_files_as_editors_save_them(tmp_path):
    text = "# photos\ninput:\n  Fit: Tile\n  colour: BGR\n  std: 5e-1\n  mean: (0.1, 0.2, 0.3)\noutput:\n"
    text += "  classes: {1: café, 0: sky}\n"
    expected = {"input": {"fit": "tile", "color": "bgr", "std": [0.5], "mean": [0.1, 0.2, 0.3]}}
    expected["output"] = {"classes": ["sky", "café"]}
    path = tmp_path / "processing.txt"
    for content in (text, json.dumps(expected, indent="\t")):
        for encoding in ("utf-8", "utf-8-sig", *(f"utf-{n}{e}" for n in (16, 32) for e in ("", "le", "be"))):
            path.write_text(content, encoding, newline="\r\n")
            assert Processing.from_json(documents.read(path)) == Processing.from_json(expected)
    for content, cause in (
        (text.encode() + b"input: {}", "'input' is given twice"),
        (b"input:\n\tfit: pad", "line 2"),
        (text.encode("cp1252"), "save it as UTF-8"),
        (text.encode("utf-16")[:-1], "save it as UTF-8"),
    ):
        path.write_bytes(content)
        with pytest.raises(tapwise.InputError, match=cause):
            documents.read(path)
