"""A photo, a volume and a folder of frames: from the library, the command and the server."""

import base64
import gzip
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tritonclient.http as triton
from monai.inferers import sliding_window_inference
from PIL import Image, ImageOps

import tapwise
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tests.support import dicom
from tests.support.cluster import Api, command
from tests.support.models import Net
from tests.support.pictures import nifti, opened, photo, saved, scan, sideways
from tests.support.references import assert_matches, in_torch, noise

MODEL = "from torch import nn\ndef build():\n    return nn.Conv2d(3, 4, 3, padding=1)\n"
PROCESSING = "input: {fit: resize, mean: 0.5, std: 0.25}\noutput: {kind: classes, classes: [a, b, c, d]}\n"
FORM = "multipart/form-data; boundary=b"


class Difference(torch.nn.Module):
    def forward(self, left, right):
        return (left - 2 * right).mean(1)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with the bundles, and the models by name."""
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    models = {"masks": torch.nn.Conv2d(3, 4, 3, padding=1), "organs": Net(1, 3, 3), "frames": Net(scale=4)}
    torch.save(
        {"state_dict": {f"model.{k}": v for k, v in models["masks"].state_dict().items()}}, folder / "a.ckpt"
    )
    (folder / "model.py").write_text(MODEL)
    (folder / "processing.yaml").write_text(PROCESSING)
    (folder / "phone.jpg").write_bytes(sideways(photo(400, 300)))
    arguments = ["--weights=a.ckpt", "--processing=processing.yaml", "--sample=phone.jpg", "--formats=onnx"]
    signature = "--input=input=batch:2,3,h:32:16..64%8,48"
    done = command("export", "model.py:build", "-o", "masks", signature, *arguments, cwd=folder)
    assert "travels with the bundle" in done.stderr
    for name, shape, processing in (
        (
            "organs",
            (2, 1, 8, 8, 8),
            {"input": {"fit": "tile", "window": [-500, 500]}, "output": {"kind": "classes"}},
        ),
        ("frames", (2, 3, 16, 16), {"input": {"fit": "tile"}, "output": {"kind": "image"}}),
        ("plain", (2, 3, 4, 4), None),
    ):
        tapwise.export(
            models.get(name, Net()), (torch.randn(shape),), folder / name, formats=[], processing=processing
        )
    sample, processing = tuple(torch.randn(2, 1, 3, 45, 70)), {"output": {"kind": "depth"}}
    tapwise.export(Difference(), sample, folder / "pairs", formats=[], processing=processing)
    return folder, models


@pytest.fixture(scope="module")
def api(made):
    settings = Settings(data_dir=made[0] / "data", port=0, max_pixels=200_000)
    with Server(
        settings, [made[0] / n for n in ("masks", "organs", "frames", "plain", "pairs")]
    ).in_background() as url:
        yield Api(url)


def expected_mask(model, data):
    image = ImageOps.exif_transpose(opened(data))
    x = torch.tensor(np.array(image.resize((48, 32), Image.Resampling.BILINEAR))).permute(2, 0, 1) / 255
    return (
        F.interpolate(model((x[None] - 0.5) / 0.25), image.size[::-1], mode="bilinear")[0].argmax(0).numpy()
    )


def test_a_photo(made, api):
    folder, models = made
    data, url = (folder / "phone.jpg").read_bytes(), str(api.base_url)
    expected, bundle = expected_mask(models["masks"], data), tapwise.load(folder / "masks")
    command("run", "masks", "phone.jpg", "-o", "run.png", cwd=folder)
    command("infer", "masks@1", "--input", "input=phone.jpg", "-o", "infer.png", "--url", url, cwd=folder)
    posted = api.post(
        "/v2/models/masks/infer", content=data, headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert posted.headers["content-type"] == "image/png"
    for result in (
        bundle.predict(folder / "phone.jpg").encode(),
        posted.content,
        *((folder / n).read_bytes() for n in ("run.png", "infer.png")),
    ):
        mask = opened(result)
        assert (mask.mode, mask.size, json.loads(mask.info["classes"])) == ("P", (300, 400), list("abcd"))
        assert (np.array(mask) != expected).sum() <= 2
    for height in (8, 36, 72):
        with pytest.raises(tapwise.GuardError):
            bundle.run({"input": noise(1, 3, height, 48)})
    np.save(folder / "x.npy", x := noise(2, 3, 32, 48))
    command("infer", "masks", "--input", "input=x.npy", "-o", "y.npz", "--url", url, cwd=folder)
    refused = command("run", "masks", "--input", "input=x.npy", "-o", "y.npy", status=1, cwd=folder)
    assert ".npz" in refused.stderr
    assert_matches(np.load(folder / "y.npz")["output"], in_torch(models["masks"], x))


def test_a_volume(made, api):
    folder, models = made
    (folder / "ct.nii.gz").write_bytes(data := gzip.compress((volume := scan(20, 14, 11)).to_bytes()))
    x = (torch.tensor(volume.get_fdata(dtype=np.float32)).clip(-500, 500) + 500) / 1000
    expected = sliding_window_inference(x[None, None], 8, 2, models["organs"])[0].argmax(0).numpy()
    command("run", "organs", "ct.nii.gz", "-o", "labels", cwd=folder)
    for result in map(
        nifti,
        (
            (folder / "labels/ct.nii.gz").read_bytes(),
            api.post("/v2/models/organs/infer", content=data).content,
        ),
    ):
        assert np.allclose(result.affine, volume.affine)
        assert (result.get_fdata() == expected).all()


def test_a_folder_of_frames_costs_no_compile(made, api):
    folder, models = made
    (folder / "clip").mkdir()
    frames = {f"{n}.png": photo(20 + n, 33 + 5 * n, seed=n) for n in range(3)}
    for name, frame in frames.items():
        frame.save(folder / "clip" / name)
    (folder / "clip/1b.png").write_bytes(saved(photo())[:300])
    jobs, url = len(api.jobs()), ("--url", str(api.base_url))
    for verb, *more in (("run",), ("infer", *url)):
        done = command(verb, "frames", "clip", "-o", verb, *more, status=1, cwd=folder)
        assert ("Wrote 3 files" in done.stdout, "error: clip/1b.png: it is damaged" in done.stderr) == (
            True,
            True,
        )
        for name, frame in frames.items():
            x = torch.tensor(np.array(frame)).permute(2, 0, 1)[None] / 255
            expected = (
                sliding_window_inference(x, 16, 2, models["frames"])[0].detach().clip(0, 1).permute(1, 2, 0)
            )
            assert np.abs(np.array(Image.open(folder / verb / name)) - expected.numpy() * 255).max() < 0.51
    again = json.loads(
        command("infer", "frames", "clip", "-o", "infer", "--json", *url, status=1, cwd=folder).stdout
    )
    assert (again["written"], len(again["skipped"]), list(again["failed"]), len(api.jobs())) == (
        [],
        3,
        ["clip/1b.png"],
        jobs,
    )


def test_bytes_inputs_and_other_answers(made, api):
    files = [saved(photo(30, 20)), saved(photo(11, 50), "webp")]
    expected = [expected_mask(made[1]["masks"], data) for data in files]
    with triton.InferenceServerClient(f"127.0.0.1:{api.base_url.port}") as client:
        entry = triton.InferInput("input", [2], "BYTES").set_data_from_numpy(np.array(files, object))
        results = list(client.infer("masks", [entry]).as_numpy("output"))
    request = {
        "inputs": [
            {
                "name": "input",
                "shape": [1],
                "datatype": "BYTES",
                "data": [base64.b64encode(files[0]).decode()],
            }
        ]
    }
    results.append(
        base64.b64decode(api.ok("POST", "/v2/models/masks/infer", json=request)["outputs"][0]["data"][0])
    )
    results.append(
        api.post("/v2/models/masks/infer", content=files[1], headers={"Accept": "image/tiff, */*"}).content
    )
    assert opened(results[-1]).format == "TIFF"
    for result, mask in zip(results, expected * 2, strict=True):
        assert (np.array(opened(result)) == mask).all()
    (output,) = api.ok(
        "POST", "/v2/models/masks/infer", content=files[0], headers={"Accept": "application/json"}
    )["outputs"]
    assert (output["shape"], output["data"]) == ([30, 20], expected[0].ravel().tolist())


def test_a_pair_an_overlay_and_a_series(made, api, tmp_path):
    folder, url, pair = made[0], str(api.base_url), {"right": photo(seed=1), "left": photo()}
    for name, image in pair.items():
        image.save(tmp_path / f"{name}.png")
    paths, bundle = {name: tmp_path / f"{name}.png" for name in pair}, tapwise.load(folder / "pairs")
    depth = bundle.predict(paths)
    assert (
        np.abs(depth.array - (np.array(pair["left"]) - 2.0 * np.array(pair["right"])).mean(-1) / 255).max()
        < 1e-5
    )
    given = [f"--input={name}={path}" for name, path in paths.items()]
    command("infer", "pairs", *given, "--overlay", "-o", tmp_path / "seen.png", "--url", url)
    assert np.array_equal(Image.open(tmp_path / "seen.png"), depth.draw())
    form = {name: saved(image) for name, image in pair.items()}
    assert api.post("/v2/models/pairs/infer?colormap=true", files=form).content == depth.encode(
        "png", "colormap"
    )
    entries = [
        {"name": name, "shape": [2], "datatype": "BYTES", "data": [base64.b64encode(data).decode()] * 2}
        for name, data in form.items()
    ]
    (output,) = api.ok("POST", "/v2/models/pairs/infer", json={"inputs": entries})["outputs"]
    assert list(map(base64.b64decode, output["data"])) == [depth.encode()] * 2
    (series := tmp_path / "series").mkdir()
    for number, data in enumerate(dicom.series()):
        (series / f"{number}.dcm").write_bytes(data)
    with tapwise.Client(url) as client:
        assert client.predict("organs", series) == tapwise.load(folder / "organs").predict(series).encode()


def test_bad_requests(api):
    png, entry = saved(photo()), {"name": "input", "shape": [1], "datatype": "BYTES"}
    cases = [
        ("plain", {"content": png}, 400, "Export it again with --processing"),
        ("masks", {"content": png[:300]}, 400, "the request's body: it is damaged or cut short"),
        ("masks", {"content": b"?", "headers": {"Content-Type": "image/png"}}, 400, "unknown format"),
        ("masks", {"content": saved(photo(500, 500))}, 413, "--max-pixels"),
        ("masks", {"content": png, "headers": {"Accept": "image/jpeg"}}, 406, "can be image/png, image/tiff"),
        ("masks", {"files": {"photo": png}, "data": {"overlay": "true"}}, 400, "go in the URL's query"),
        ("masks", {"content": png, "params": {"overlay": "maybe"}}, 400, "expected true or false"),
        ("masks", {"content": b"--b\r\n", "headers": {"Content-Type": FORM}}, 400, "the form is cut short"),
        ("pairs", {"content": png}, 400, "-F left=@FILE -F right=@FILE"),
        ("pairs", {"files": {"left": png}}, 400, "'right'"),
        ("organs", {"content": png, "params": {"overlay": "true"}}, 400, "a volume has no overlay"),
        ("masks", {"json": {"inputs": [{**entry, "data": ["photo.jpg"]}]}}, 400, "must be base64"),
        ("masks", {"json": {"inputs": [{**entry, "data": ["", ""]}]}}, 400, "holds 2 files"),
    ]
    for model, request, status, cause in cases:
        response = api.post(f"/v2/models/{model}/infer", **request)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text
