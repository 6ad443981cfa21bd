"""A real server on loopback, called by tritonclient and by plain HTTP."""

import gzip
import json

import httpx
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tapwise
from tapwise_server.api.protocol import messages
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tests.support.references import assert_matches, in_torch, noise

DTYPES = ["bool", "float16", "bfloat16", "float32", "float64"]
DTYPES += [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
LENGTH = "Inference-Header-Content-Length"


class Echo(torch.nn.Module):
    def forward(self, x):
        return {f"same_{name}": value.clone() for name, value in x.items()}


@pytest.fixture(scope="module")
def url(unet, tmp_path_factory):
    sample = {dtype: noise(2, dtype=dtype) for dtype in DTYPES}
    folder = tmp_path_factory.mktemp("served")
    echo = tapwise.export(Echo(), (sample,), folder / "echo", formats=[])
    relu = tapwise.export(
        torch.nn.ReLU(), (noise(2, 3),), folder / "relu", formats=[], dynamic={"input": {0: "n"}}
    )
    settings = Settings(data_dir=folder / "data", port=0, max_body_mb=1)
    with Server(settings, [unet[1].path, echo.path, relu.path]).in_background() as address:
        yield address


@pytest.fixture
def client(url):
    with triton.InferenceServerClient(url.removeprefix("http://")) as connection:
        yield connection


def tensor(name, array, binary=True):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def post(url, model, body, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(
        f"{url}/v2/models/{model}/infer", content=content, headers=headers, timeout=60, trust_env=False
    )


def request(**changes):
    return {
        "inputs": [{"name": "input", "shape": [1, 3], "datatype": "FP32", "data": [1, -2, 3.5], **changes}]
    }


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("unet", "1")
    assert not client.is_model_ready("unet", "2")
    assert len(client.get_server_metadata()["extensions"]) == 5
    metadata = client.get_model_metadata("unet")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, -1, -1]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 2, -1, -1]}]


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_infer(client, unet, binary, compression):
    x = noise(3, 3, 8, 12)
    result = client.infer(
        "unet",
        [tensor("x", x, binary)],
        outputs=[triton.InferRequestedOutput("output", binary_data=binary)],
        request_id="r1",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "r1"
    assert_matches(result.as_numpy("output"), in_torch(unet[0], x))


def test_every_datatype_with_json_and_binary_mixed(client):
    arrays = {dtype: noise(2, dtype=dtype) for dtype in DTYPES}
    arrays |= {"uint64": np.uint64([2**64 - 1, 0])}
    arrays |= {"int64": np.array([2**60 + 1, -1]), "float32": np.float32([np.nan, -np.inf])}
    inputs = [
        tensor(f"x_{d}", array, binary=d in ("uint8", "float16", "bfloat16")) for d, array in arrays.items()
    ]
    result = client.infer("echo", inputs)
    for dtype, array in arrays.items():
        assert_matches(result.as_numpy(f"same_{dtype}").astype(dtype), array, 0)


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    wanted = triton.InferRequestedOutput("output", binary_data=binary, class_count=2)
    result = client.infer("relu", [tensor("input", np.float32([[1, 3, 2], [5, 0, 7.5]]))], outputs=[wanted])
    assert result.as_numpy("output").astype(str).tolist() == [["3.0:1", "2.0:2"], ["7.5:2", "5.0:0"]]


def test_configuration_statistics_and_the_repository(client):
    config = client.get_model_config("relu")
    assert (config["max_batch_size"], config["input"]) == (
        32,
        [{"name": "input", "data_type": "TYPE_FP32", "dims": [3]}],
    )

    def counts():
        (found,) = client.get_inference_statistics("relu", "1")["model_stats"]
        return np.array([found["inference_count"], found["inference_stats"]["success"]["count"]])

    def state():
        return {entry["name"]: entry["state"] for entry in client.get_model_repository_index()}["relu"]

    before, x = counts(), [tensor("input", noise(2, 3))]
    client.infer("relu", x, model_version="1", timeout=60_000_000)
    assert (counts() - before).tolist() == [2, 1]
    assert {found["name"] for found in client.get_inference_statistics()["model_stats"]} == {
        "unet",
        "echo",
        "relu",
    }
    client.unload_model("relu")
    assert (state(), client.is_model_ready("relu")) == ("UNAVAILABLE", False)
    with pytest.raises(InferenceServerException, match="was unloaded"):
        client.infer("relu", x)
    client.load_model("relu")
    assert (state(), client.is_model_ready("relu")) == ("READY", True)


def test_nested_data_unknown_keys_and_nan(url):
    response = post(url, "relu", request(data=[[float("nan"), -2, 3.5]], colour="blue"))
    assert response.headers["content-type"] == "application/json"
    np.testing.assert_array_equal(response.json()["outputs"][0]["data"], [np.nan, 0, 3.5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_in_each_of_its_encodings(url, encoding):
    answer = post(
        url, "relu", json.dumps(request() | {"id": "é猫"}, ensure_ascii=False).encode(encoding)
    ).json()
    assert (answer["id"], answer["outputs"][0]["data"]) == ("é猫", [1, 0, 3.5])
    job = json.dumps({"kind": "compile", "model": "é猫"}, ensure_ascii=False).encode(encoding)
    assert (
        "unknown model 'é猫'"
        in httpx.post(f"{url}/api/v1/jobs", content=job, trust_env=False).json()["error"]
    )


def test_a_raw_body(url):
    response = post(url, "relu", np.float32([1, -2, 3, -4, 5, 6]).tobytes(), {LENGTH: "0"})
    assert response.content[int(response.headers[LENGTH]) :] == np.float32([1, 0, 3, 0, 5, 6]).tobytes()


def test_a_raw_body_is_one_row_of_a_batch(export):
    bundle = export(torch.nn.ReLU(), noise(2, 3), formats=[], dynamic={"input": {0: "n", 1: "length"}})
    assert messages.raw_request(bundle.graph, 20).inputs[0].shape == [1, 5]


def test_what_perf_analyzer_reads_keeps_the_version(client):
    (statistics,) = client.get_inference_statistics("relu@1")["model_stats"]
    read = (client.get_model_metadata("relu@1"), client.get_model_config("relu@1"), statistics)
    assert [each["name"] for each in read] == ["relu@1"] * 3


def test_tritonclient_reads_a_broken_guard(client):
    with pytest.raises(InferenceServerException, match=r"\[400\] height=10 .*height=8 or 12"):
        client.infer("unet", [tensor("x", noise(1, 3, 10, 8))])


BINARY = json.dumps(request(data=None, parameters={"binary_data_size": 12})).encode()


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (request(name="inptu"), None, 400, "unknown input 'inptu'; expected 'input'"),
        (request(datatype="FP64"), None, 400, "expected datatype FP32, got FP64"),
        (request(shape=[3]), None, 400, "expected shape [n, 3], got [3]"),
        (request(shape=[-1, 3]), None, 400, "inputs.0.shape.0"),
        (request(shape=[2**30, 3]), None, 413, "--max-request-memory-mb"),
        (request(shape=[2**20, 3]), None, 413, "--max-tensor-mb"),
        (request(shape=[2**10, 3]), None, 400, "expected 3072 values"),
        (request(data=[1, "2", 3]), None, 400, "expected FP32 values, got '2'"),
        (request(data=[1, None, 3]), None, 400, "expected FP32 values, got None"),
        (request(data=[1, 1e39, 3]), None, 400, "expected FP32 values, got 1e+39"),
        (request(data=[[1], [2, 3]]), None, 400, "nested"),
        (request(data=None), None, 400, "exactly one of data"),
        ({"inputs": request()["inputs"] * 2}, None, 400, "given twice"),
        ({"inputs": []}, None, 400, "missing input 'input'"),
        ({**request(), "outputs": [{"name": "y"}]}, None, 400, "unknown output 'y'"),
        ({}, None, 400, "inputs is missing"),
        ([], None, 400, "JSON object"),
        (b"\xff{", None, 400, "not valid JSON"),
        (b"[" * 100_000, None, 400, "--max-json-depth"),
        (BINARY + bytes(8), {LENGTH: str(len(BINARY))}, 400, "expected 12 bytes"),
        (BINARY + bytes(13), {LENGTH: str(len(BINARY))}, 400, "1 bytes more"),
        (BINARY, {LENGTH: "9999"}, 400, LENGTH),
        (b"plain", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(bytes(2 << 20), mtime=0), {"Content-Encoding": "gzip"}, 413, "--max-inflated-mb"),
        (bytes((1 << 20) + 1), None, 413, "--max-body-mb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(url, body, headers, status, message):
    response = post(url, "relu", body, headers)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert message in response.json()["error"]


@pytest.mark.parametrize("value", [1.5, 256, -1, True, float("nan")])
def test_integers_are_never_truncated_or_wrapped(url, value):
    inputs = [
        {
            "name": f"x_{d}",
            "shape": [2],
            "datatype": np_to_triton_dtype(np.dtype(d)),
            "data": {"uint8": [value, 1], "bool": [True, True]}.get(d, [1, 1]),
        }
        for d in DTYPES
    ]
    assert f"expected UINT8 values, got {value}" in post(url, "echo", {"inputs": inputs}).json()["error"]


def test_unknown_model_and_route(url):
    response = post(url, "nothing", request())
    assert (response.status_code, "'unet'" in response.json()["error"]) == (404, True)
    assert httpx.get(f"{url}/nowhere", trust_env=False).json() == {"error": "Not Found: GET /nowhere"}


def test_a_port_in_use_and_two_models_of_one_name(url, unet):
    with pytest.raises(tapwise.InputError, match="cannot listen"):
        Server(Settings(port=int(url.rsplit(":", 1)[1])))
    with pytest.raises(tapwise.InputError, match="both be served as 'unet'"):
        Server(Settings(port=0), [unet[1].path] * 2)
