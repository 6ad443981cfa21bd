"""ONNX's own node tests, through `tapwise.onnx_backend`.

Generating the cases takes seconds, so they are run in parts and not collected one by one.
"""

import re

import jax
import pytest

from tapwise import UnsupportedError
from tests.support import onnx_nodes

PARTS = 16
FAMILY = re.compile(
    r"resize_|upsample_|gridsample|affine_grid|(constant|edge|reflect|wrap|negative)_pad|center_crop_pad"
)

# Cases → what their refusal must say, which is also the reason.
REFUSED = {
    r"(cast|castlike|(de)?quantizelinear)_(?i:.*(e4m3|e5m2|e8m0|e2m1|int[24]))": "element type (float|u?int)",
    r"string_|strnormalizer_|regex_full_match_|equal_string|ai_onnx_ml_label_encoder_": "element type string",
    r"nonzero_|nonmaxsuppression_|unique_|compress_|if_opt$": "depends on the data",
    r"training_dropout(_default)?(_mask)?$": "draws random numbers",
    r"bernoulli": r"onnx\.RandomUniformLike",
    r"adagrad|adam|(nesterov_)?momentum": r"onnx\.ai\.onnx\.preview\.training::",
    r"ai_onnx_ml_(array|binarizer|tree)": r"onnx\.ai\.onnx\.ml::",
    r"dequantizepacked_": r"onnx\.DequantizePacked",
    r"image_decoder_": r"onnx\.ImageDecoder",
    r"melweightmatrix": r"onnx\.MelWeightMatrix",
    r"tfidfvectorizer_": r"onnx\.TfIdfVectorizer",
    r"averagepool_3d_dilations_large_.*_is_1_ceil_mode_is_True": "ONNX's tests and ONNX Runtime disagree",
}
# Cases that miss their own tolerance → why. Each must still be within one rounding of the largest value.
ROUNDED = {
    r"logsoftmax_small_log_probability_.*_expanded(?!_ver29)": "it takes the log of a sum rounded to 1",
    r"dft_inverse(_opset19)?$": "the expected values hold float32 noise where the exact result is 0",
    r"attention_4d_causal_fp16": "XLA keeps float32 between two float16 ops, where NumPy rounds",
}
# Some of each family of rules, sequences, optionals, a graph with no input, and both kinds of failure.
SLICE = """
    resize_upsample_scales_cubic resize_downsample_sizes_linear_antialias reflect_pad wrap_pad
    gridsample_bicubic conv_with_strides_padding convtranspose_pads qlinearconv maxpool_2d_pads
    averagepool_2d_ceil gemm_all_attributes matmul_4d einsum_batch_matmul attention_4d_causal dft
    relu clip max_float32 mod_int64_fmod cast_FLOAT_to_DOUBLE reduce_max_keepdims_random
    reduce_sum_keepdims_random softmax_large_number layer_normalization_3d_axis1_epsilon batchnorm_example
    concat_3d_axis_1 transpose_all_permutations_3 slice_neg_steps split_variable_parts_2d_opset18
    reshape_negative_dim shape constant gather_2d_indices scatter_elements_with_axis top_k
    if loop11 scan_sum scan9_sum lstm_with_peepholes gru_defaults sequence_insert_at_back identity_opt
    optional_get_element_optional_sequence nonzero_example dft_inverse
    roialign_aligned_true deform_conv_with_mask_bias layer_normalization_2d_axis0_expanded
"""


def entry(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


def judge(name, case):
    """An expected failure is strict: it must fail, and in the way that its table says."""
    if refusal := entry(REFUSED, name):
        with pytest.raises(UnsupportedError, match=refusal):
            onnx_nodes.check(case)
    elif entry(ROUNDED, name):
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            onnx_nodes.check(case)
        onnx_nodes.check(case, onnx_nodes.within_one_rounding)
    else:
        onnx_nodes.check(case)


def run(names):
    failures = []
    for name in names:
        try:
            judge(name, onnx_nodes.cases()[name])
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    jax.clear_caches()
    assert not failures, "\n".join(failures)


def test_the_expected_failures_are_those_that_the_docs_count():
    names = sorted(onnx_nodes.cases())
    family = set(filter(FAMILY.match, names))
    refused, rounded = ({name for name in names if entry(table, name)} for table in (REFUSED, ROUNDED))
    assert (len(names), len(family), len(refused), len(rounded - refused)) == (2228, 89, 262, 22)
    assert not family & (refused | rounded)
    assert all(any(re.match(pattern, name) for name in names) for pattern in REFUSED | ROUNDED)


def test_a_slice():
    run(SLICE.split())


@pytest.mark.conformance
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case(part):
    run(sorted(onnx_nodes.cases())[part::PARTS])
