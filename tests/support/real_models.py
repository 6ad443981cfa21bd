"""Other people's models, each as the arguments of `tapwise.export`. The `hf:` ones are downloaded."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tapwise_export.sources.huggingface import hub_inputs
from tapwise_export.sources.huggingface.pretrained import load_model
from tests.support.references import assert_matches, assert_verified, run_onnx, to_numpy

BATCH = {0: "batch"}
PICTURES = {0: "batch", 2: "height", 3: "width"}


class Case(NamedTuple):
    model: Any
    kwargs: dict
    dynamic: dict
    other_shape: tuple
    """Of the inputs, for a test to try a shape that export did not."""


def assert_exported(case, bundle):
    """Every form is verified, and XLA and the ONNX file equal the model at the other shape."""
    assert_verified(bundle)
    inputs = {name: np.resize(x.ravel()[::-1], case.other_shape) for name, x in bundle.sample_inputs.items()}
    with torch.no_grad():
        result = case.model.eval()(**(case.kwargs | {name: torch.tensor(x) for name, x in inputs.items()}))
    expected = [to_numpy(y) for y in pytree.tree_leaves(result)]
    for outputs in (bundle.run(inputs), run_onnx(bundle, inputs)):
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            scale = min(1, np.abs(wanted).max())  # small outputs are held to their own size
            assert_matches(actual / scale, wanted / scale, 1e-4)


def resnet50():
    sample = {"pixel_values": torch.randn(2, 3, 224, 224)}
    return Case(load_model("hf:microsoft/resnet-50"), sample, {"pixel_values": BATCH}, (4, 3, 224, 224))


def dinov2_small():
    sample = {"pixel_values": torch.randn(2, 3, 224, 224)}
    return Case(load_model("hf:facebook/dinov2-small"), sample, {"pixel_values": PICTURES}, (1, 3, 182, 308))


def vit_base():
    sample = {"pixel_values": torch.randn(2, 3, 160, 192), "interpolate_pos_encoding": True}
    model = load_model("hf:google/vit-base-patch16-224")
    return Case(model, sample, {"pixel_values": PICTURES}, (1, 3, 256, 128))


def distilbert():
    model = load_model(source := "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    return Case(model, *hub_inputs.default(source, model, None), (1, 77))


def whisper_tiny_encoder():
    model = load_model(source := "hf:openai/whisper-tiny")
    features = hub_inputs.default(source, model, None)[0]["input_features"][:1]
    return Case(model.get_encoder(), {"input_features": features}, {}, features.shape)


def segformer_b0():
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))
    return Case(
        model, {"pixel_values": torch.randn(2, 3, 128, 160)}, {"pixel_values": PICTURES}, (1, 3, 192, 96)
    )


def depth_anything():
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    model = DepthAnythingForDepthEstimation(DepthAnythingConfig())
    for layer in [*model.neck.modules(), *model.head.modules()]:
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            # The library's own start gives depths near 0, which any tolerance would pass.
            torch.nn.init.kaiming_normal_(layer.weight)
    model.head.conv3.weight.data.abs_()
    # Its head takes `int()` of the height and width, which fixes them.
    return Case(
        model, {"pixel_values": torch.randn(2, 3, 112, 140)}, {"pixel_values": BATCH}, (4, 3, 112, 140)
    )


def segresnet_3d():
    from monai.networks.nets import SegResNet

    axes = {0: "batch", 2: "depth", 3: "height", 4: "width"}
    return Case(
        SegResNet(spatial_dims=3), {"x": torch.randn(2, 1, 16, 24, 32)}, {"x": axes}, (1, 1, 32, 16, 40)
    )


def autoencoder_kl():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(32, 64, 128),
    )
    return Case(model, {"sample": torch.randn(2, 3, 32, 48)}, {"sample": PICTURES}, (1, 3, 64, 40))


def kornia_blur_and_pyramid():
    from tests.support.pyramid import BlurAndPyramid

    # Its pyramid takes `float()` of the height and width, which fixes them.
    return Case(BlurAndPyramid(), {"x": torch.randn(2, 3, 65, 96)}, {"x": BATCH}, (5, 3, 65, 96))


MODELS = {
    build.__name__: build
    for build in (
        resnet50,
        dinov2_small,
        vit_base,
        distilbert,
        whisper_tiny_encoder,
        segformer_b0,
        depth_anything,
        segresnet_3d,
        autoencoder_kl,
        kornia_blur_and_pyramid,
    )
}
