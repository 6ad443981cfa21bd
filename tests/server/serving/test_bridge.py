"""A shape that has no executable is answered by ONNX Runtime, says so, and ends on XLA if it recurs."""

import base64
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F
import tritonclient.grpc as triton

import tapwise
from tapwise.http.readiness import wait_until_ready
from tapwise.http.remote import Remote
from tapwise_export.format import storage
from tapwise_export.hardware import devices
from tapwise_server.serving.bridge import RECURRENCES, Usage, obstacle
from tapwise_server.settings import Settings
from tests.server.serving.test_traffic import metric, post
from tests.support.cluster import output_of
from tests.support.pictures import photo, saved
from tests.support.references import Call, assert_matches, in_torch, noise
from tests.support.services import eventually

# 16 KiB of input make 12 MiB between the two resizes.
ZOOM = Call(lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=16, mode="bilinear").cumsum(-1), 16) / 100)
AT_ONCE = {"Request-Timeout": "0.05"}


def export_zoom(export_once, name, model):
    options = {"dynamic": {"x": {2: "height", 3: "width"}}, "formats": ["onnx"], "quick": True}
    processing = {"input": {"fit": "none"}, "output": {"kind": "image"}}
    return export_once(name, model, noise(1, 3, 4, 6), processing=processing, **options)


@pytest.fixture(scope="module")
def zoom(export_once):
    return export_zoom(export_once, "bridged/zoom", ZOOM)


def engine_for(api, x):
    response = post(api, x, "zoom")
    assert_matches(output_of(response), in_torch(ZOOM, x))
    assert response.json()["parameters"]["engine"] == response.headers["tapwise-engine"]
    return response.headers["tapwise-engine"]


def test_new_shapes_compile_nothing_and_one_that_recurs_ends_on_xla(pool, serve, zoom):
    server, api = serve(pool, zoom, grpc_port=0)
    bridge, jobs = server.models.ready(server.versions[0]).bridge, len(api.jobs())
    assert (engine_for(api, noise(1, 3, 4, 6)), bridge.size_bytes) == ("xla", 0)
    assert {engine_for(api, noise(1, 3, side, 9)) for side in range(2, 14)} == {"onnxruntime"}

    file = saved(photo(11, 7))
    as_body = api.post("/v2/models/zoom/infer", content=file)
    entry = {"name": "x", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(file).decode()]}
    as_bytes = api.ok("POST", "/v2/models/zoom/infer", json={"inputs": [entry]})
    assert (as_body.headers["tapwise-engine"], as_bytes["parameters"]["engine"]) == ("onnxruntime",) * 2
    assert (len(api.jobs()), metric(api, "answers_total", engine="onnxruntime")) == (jobs, 14)

    x = noise(1, 3, 5, 5)
    tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    with triton.InferenceServerClient(server.grpc_address) as client:

        def over_grpc():
            result = client.infer("zoom", [tensor])
            assert_matches(result.as_numpy("output"), in_torch(ZOOM, x))
            return result.get_response().parameters["engine"].string_param

        assert over_grpc() == "onnxruntime"
        eventually(lambda: over_grpc() == "xla")
    assert len(api.jobs()) == jobs + 1
    assert engine_for(serve(pool, zoom)[1], x) == "xla"  # another server finds it in the pool


def test_the_guards_and_the_memory_limit_hold_and_an_idle_session_is_closed(pool, serve, zoom):
    server, api = serve(pool, zoom, max_request_memory_mb=4, bridge_idle_seconds=0.2)
    bridge = server.models.ready(server.versions[0]).bridge
    assert post(api, noise(1, 3, 0, 5), "zoom").status_code == 400
    vast = post(api, noise(1, 3, 64, 64), "zoom")
    assert (vast.status_code, "--max-request-memory-mb" in vast.text) == (413, True), vast.text
    for _ in range(2):
        assert engine_for(api, noise(1, 3, 3, 7)) == "onnxruntime"
        eventually(lambda: bridge.size_bytes == 0)


def test_a_pushed_version_answers_before_it_is_compiled_unless_told_to_wait(tmp_path, serve, zoom):
    (_, api), (_, waiting) = serve(tmp_path), serve(tmp_path, new_shapes="wait")  # and no worker
    api.push(zoom, "zoom")
    assert engine_for(api, x := noise(1, 3, 4, 6)) == "onnxruntime"
    assert api.ok("POST", "/v2/repository/index")[-1]["state"] == "LOADING"
    assert post(waiting, x, "zoom", AT_ONCE).status_code == 503


def test_a_file_that_disagrees_with_the_sample_answers_nothing(tmp_path, serve, zoom, export_once):
    other = export_zoom(export_once, "bridged/other", Call(lambda x: x + 1))
    shutil.copyfile(other.path / "model.onnx", shutil.copytree(zoom.path, tmp_path / "zoom") / "model.onnx")
    manifest = json.loads((path := tmp_path / "zoom/manifest.json").read_text())
    manifest["files"]["model.onnx"] = storage.digest(other.path / "model.onnx")
    storage.write_json(path, manifest)
    _, api = serve(tmp_path / "data")
    api.push(tapwise.load(path.parent), "zoom")
    answer = post(api, noise(1, 3, 3, 3), "zoom", {"Request-Timeout": "2"})
    assert answer.status_code == 503, answer.text


def test_a_pushed_version_is_loaded_by_whoever_waits_for_it(pool, serve, zoom):
    server, api = serve(pool)
    remote = Remote(str(api.base_url), None)
    wait_until_ready(remote, "pushed", number := api.push(zoom, "pushed")["version"])
    assert [each["name"] for each in api.ok("POST", "/v2/repository/index", json={"ready": True})] == [
        "pushed"
    ]
    api.post("/v2/repository/models/pushed/unload")
    wait_until_ready(remote, "pushed", number)
    assert server.models.withdrawn == {"pushed"}
    remote.close()


def test_where_it_applies(zoom):
    def why(status=zoom.manifest.formats["onnx"], device=devices.CPU, **settings):
        return obstacle(
            replace(zoom.manifest, formats={"onnx": status}), zoom.graph, device, Settings(**settings)
        )

    verified = zoom.manifest.formats["onnx"]
    assert why() is None
    assert "--new-shapes" in why(new_shapes="wait")
    assert "bf16" in why(precision="bf16")
    assert "plain CPU" in why(device=replace(devices.CPU, card=devices.virtual_cards(1, "")[0]))
    assert "no verified" in why(replace(verified, state="not run"))
    assert "only one shape" in why(replace(verified, checks=verified.checks[:1] * 2))


def test_a_model_that_divides_its_integers_is_not_bridged(export_once):
    """ONNX Runtime dies of SIGFPE on the least int64 divided by -1."""
    options = {"dynamic": {"x": {1: "size"}}, "formats": ["onnx"], "quick": True}
    bundle = export_once(
        "bridged/divide", Call(lambda x: x[0] // x[1]), np.int64([[7, 8, 9], [1, 2, 3]]), **options
    )
    assert "divides integers" in obstacle(bundle.manifest, bundle.graph, devices.CPU, Settings())


@pytest.mark.parametrize(
    ("runs", "seconds", "repays"), [(1, 100, False), (2, 4, False), (2, 5, True), (RECURRENCES, 0.1, True)]
)
def test_when_a_shape_has_recurred_enough(runs, seconds, repays):
    assert Usage(runs=runs, seconds=seconds).repays(compile_seconds=5) == repays
