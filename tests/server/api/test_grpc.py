"""The gRPC service, called by tritonclient as it is."""

import queue
import subprocess

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tests.support.cluster import Api
from tests.support.pictures import opened, photo, saved
from tests.support.references import Call, assert_matches, in_torch, noise
from tests.support.services import program

X = noise(2, 2, 6, 6)


@pytest.fixture(scope="module")
def served(scalers, export_once, tmp_path_factory):
    processing = {"input": {"fit": "resize"}, "output": {"kind": "image"}}
    photos = export_once(
        "photos", Call(lambda x: 1 - x), noise(1, 3, 4, 4), formats=[], processing=processing
    )
    small = export_once("int8/small", Call(lambda x: x + 1), torch.zeros(1, 3, dtype=torch.int8), formats=[])
    settings = Settings(data_dir=tmp_path_factory.mktemp("grpc"), port=0, grpc_port=0, max_body_mb=1)
    server = Server(settings, [scalers[0][1].path, photos.path, small.path])
    with server.in_background() as url, Api(url) as api:
        yield server.grpc_address, api, settings


@pytest.fixture
def client(served):
    with triton.InferenceServerClient(served[0]) as connection:
        yield connection


def inputs(array, name="x"):
    return [triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)]


def test_inference_and_its_shared_statistics(client, served, scalers):
    def count():
        return served[1].ok("GET", "/v2/models/scaler/stats")["model_stats"][0]["inference_count"]

    before = count()
    result = client.infer(
        "scaler", inputs(X), request_id="é1", compression_algorithm="gzip", client_timeout=60
    )
    assert_matches(result.as_numpy("output"), in_torch(scalers[0][0], X))
    assert (result.get_response().id, result.get_response().model_version) == ("é1", "1")
    assert client.get_inference_statistics("scaler").model_stats[0].inference_count == count() == before + 2
    assert client.get_inference_statistics().model_stats
    file = np.array([saved(photo(4, 4))], object)
    (answer,) = client.infer("photos", inputs(file)).as_numpy("output")
    assert np.array_equal(opened(answer), 255 - np.asarray(photo(4, 4)))


def test_metadata_health_and_the_repository(client, served):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("scaler", "1")) == (
        True,
    ) * 3
    assert not client.is_model_ready("nothing")
    assert client.get_server_metadata().name == "tapwise"
    about, config = client.get_model_metadata("scaler@1"), client.get_model_config("scaler@1").config
    assert (about.name, about.inputs[0].shape, config.name) == ("scaler@1", [-1, 2, 6, 6], "scaler@1")
    assert (config.max_batch_size, config.output[0].dims) == (32, [3, 12, 12])
    assert config.input[0].data_type == triton.model_config_pb2.TYPE_FP32
    assert config.HasField("dynamic_batching")
    client.unload_model("small")
    assert {m.name: m.state for m in client.get_model_repository_index().models}["small"] == "UNAVAILABLE"
    client.load_model("small")
    with grpc.insecure_channel(served[0]) as channel:
        for name in ("", "inference.GRPCInferenceService"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert answer.status == answer.SERVING


def test_a_model_that_is_never_batched_has_k_classes(client):
    wanted = [triton.InferRequestedOutput("output", class_count=2)]
    result = client.infer("small", inputs(np.int8([[1, 5, 3]])), outputs=wanted)
    assert result.as_numpy("output").tolist() == [b"6:1", b"4:2"]


def test_typed_contents(served):
    def ask(**contents):
        tensor = {"name": "x", "datatype": "INT8", "shape": [1, 3], "contents": contents}
        return stub.ModelInfer(service_pb2.ModelInferRequest(model_name="small", inputs=[tensor]))

    with grpc.insecure_channel(served[0]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert ask(int_contents=[1, -2, 3]).raw_output_contents == [np.int8([2, -1, 4]).tobytes()]
        for contents, cause in (
            ({"int_contents": [1, 300, 3]}, "expected INT8 values, got 300"),
            ({"fp32_contents": [1, 2, 3]}, "go in contents.int_contents"),
            ({}, "expected 3 bytes"),
        ):
            with pytest.raises(grpc.RpcError, match=cause):
                ask(**contents)
        with pytest.raises(grpc.RpcError, match="is no ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")


@pytest.mark.parametrize(
    ("model", "x", "cause"),
    [
        ("nothing", X, "NOT_FOUND.*unknown model"),
        ("a/b", X, "NOT_FOUND"),
        ("scaler", X[:, :1], "INVALID_ARGUMENT.*'x'"),
        ("scaler", np.zeros((4000, 2, 6, 6), np.float32), "RESOURCE_EXHAUSTED"),
    ],
)
def test_refusals(client, model, x, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.infer(model, inputs(x))


def test_a_stream_answers_in_order_and_outlasts_a_bad_request(client, scalers):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for number, x in enumerate((X, X[:, :1], X + 1)):
        client.async_stream_infer("scaler", inputs(x), request_id=str(number))
    first, second, third = (answers.get(timeout=60) for _ in range(3))
    client.stop_stream()
    assert (first.get_response().id, "'x'" in str(second)) == ("0", True)
    assert_matches(third.as_numpy("output"), in_torch(scalers[0][0], X + 1))


def test_tls_and_tokens_and_a_stream_that_ends_with_its_token(tmp_path):
    command = [
        program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    command += ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*command, "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True, capture_output=True
    )
    files = {"tls_cert": tmp_path / "cert", "tls_key": tmp_path / "key"}
    server = Server(Settings(data_dir=tmp_path / "data", port=0, grpc_port=0, worker=False, **files))
    tokens = server.models._services.tokens
    headers = {"authorization": f"Bearer {tokens.create('site', ['infer'])['token']}"}
    secure = {"ssl": True, "root_certificates": str(tmp_path / "cert")}
    with server.in_background(), triton.InferenceServerClient(server.grpc_address, **secure) as client:
        assert client.is_server_ready()
        assert client.get_server_metadata(headers).name == "tapwise"
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.get_server_metadata()
        with pytest.raises(InferenceServerException, match=r"PERMISSION_DENIED.*scope admin"):
            client.unload_model("any", headers)
        errors = queue.Queue()
        client.start_stream(lambda result, error: errors.put(error), headers=headers)
        client.async_stream_infer("nothing", inputs(X))
        assert "unknown model" in str(errors.get(timeout=60))
        tokens.revoke("site")
        assert "UNAUTHENTICATED" in str(errors.get(timeout=60))
