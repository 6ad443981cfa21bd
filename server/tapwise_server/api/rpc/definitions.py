"""The protocol's messages, by the field numbers of its specification and of Triton's extensions."""

from tapwise_server.api.protocol.protobuf import message_classes

PACKAGE = "inference"
SERVICE = f"{PACKAGE}.GRPCInferenceService"
DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_OF_A_VERSION = "string name 1, string version 2"
_TENSOR = "string name 1, string datatype 2, int64[] shape 3"
_CALL = "string model_name 1, string model_version 2, string id 3, Parameter[] parameters 4"
# A map is written as what it is on the wire: repeated pairs of a key and a value.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live 1",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready 1",
    "ModelReadyRequest": _OF_A_VERSION,
    "ModelReadyResponse": "bool ready 1",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "string name 1, string version 2, string[] extensions 3",
    "ModelMetadataRequest": _OF_A_VERSION,
    "TensorMetadata": _TENSOR,
    "ModelMetadataResponse": "string name 1, string[] versions 2, string platform 3, "
    "TensorMetadata[] inputs 4, TensorMetadata[] outputs 5",
    "InferParameter": "bool? bool_param 1, int64? int64_param 2, string? string_param 3, "
    "double? double_param 4, uint64? uint64_param 5",
    "Parameter": "string key 1, InferParameter value 2",
    "InferTensorContents": "bool[] bool_contents 1, int32[] int_contents 2, int64[] int64_contents 3, "
    "uint32[] uint_contents 4, uint64[] uint64_contents 5, float[] fp32_contents 6, "
    "double[] fp64_contents 7, bytes[] bytes_contents 8",
    "InferTensor": f"{_TENSOR}, Parameter[] parameters 4, InferTensorContents contents 5",
    "RequestedOutput": "string name 1, Parameter[] parameters 2",
    "ModelInferRequest": f"{_CALL}, InferTensor[] inputs 5, RequestedOutput[] outputs 6, "
    "bytes[] raw_input_contents 7",
    "ModelInferResponse": f"{_CALL}, InferTensor[] outputs 5, bytes[] raw_output_contents 6",
    "ModelStreamInferResponse": "string error_message 1, bytes infer_response 2",
    "ModelConfigRequest": _OF_A_VERSION,
    "ModelInput": "string name 1, DataType data_type 2, int64[] dims 4",
    "ModelOutput": "string name 1, DataType data_type 2, int64[] dims 3",
    "DynamicBatching": "uint64 max_queue_delay_microseconds 2",
    "ModelConfig": "string name 1, string platform 2, int32 max_batch_size 4, ModelInput[] input 5, "
    "ModelOutput[] output 6, DynamicBatching dynamic_batching 11, string backend 17",
    "ModelConfigResponse": "ModelConfig config 1",
    "ModelStatisticsRequest": _OF_A_VERSION,
    "Duration": "uint64 count 1, uint64 ns 2",
    "InferStatistics": "Duration success 1, Duration fail 2, Duration queue 3, Duration compute_input 4, "
    "Duration compute_infer 5, Duration compute_output 6, Duration cache_hit 7, Duration cache_miss 8",
    "BatchStatistics": "uint64 batch_size 1, Duration compute_infer 3",
    "ModelStatistics": f"{_OF_A_VERSION}, uint64 last_inference 3, uint64 inference_count 4, "
    "uint64 execution_count 5, InferStatistics inference_stats 6, BatchStatistics[] batch_stats 7",
    "ModelStatisticsResponse": "ModelStatistics[] model_stats 1",
    "RepositoryIndexRequest": "string repository_name 1, bool ready 2",
    "ModelIndex": f"{_OF_A_VERSION}, string state 3, string reason 4",
    "RepositoryIndexResponse": "ModelIndex[] models 1",
    "RepositoryModelLoadRequest": "string model_name 2, bytes[] parameters 3",
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": "string model_name 2",
    "RepositoryModelUnloadResponse": "",
}


MESSAGES = message_classes(PACKAGE, _MESSAGES, {"DataType": [f"TYPE_{name}" for name in DATA_TYPES.split()]})
