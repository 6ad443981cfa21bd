"""Architectures for the export sweep, with random weights. The list was fixed before any of them was tried.

Each has a dynamic batch, and a dynamic height and width too if it labels pixels with convolutions alone.
A model that fails stays on the list.

    python -m tests.support.architectures [NAME ...]
"""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tapwise
from tests.support.real_models import Case, assert_exported


class Architecture(NamedTuple):
    library: str
    build: Any
    """Takes the library's module."""
    shape: tuple
    input: str = "x"
    any_size: bool = False


class Outcome(NamedTuple):
    state: str
    """verified, refused or wrong. A wrong one was exported, and then differed from its source."""
    cause: str
    seconds: float


def _timm(name, side=128):
    return Architecture("timm", lambda timm: timm.create_model(name, pretrained=False), (3, side, side))


def _smp(name, encoder="resnet18"):
    def build(smp):
        return getattr(smp, name)(encoder, encoder_weights=None, classes=3)

    return Architecture("segmentation_models_pytorch", build, (3, 128, 128), any_size=True)


def _torchvision(name, side=128, input="x", **options):
    def build(models):
        return models.get_model(name, weights=None, **options)

    return Architecture("torchvision.models", build, (3, side, side), input, "weights_backbone" in options)


def _monai(name, *args, shape=(1, 32, 32, 32), input="x", any_size=True, **options):
    return Architecture(
        "monai.networks.nets", lambda nets: getattr(nets, name)(*args, **options), shape, input, any_size
    )


def _transformers(name, head="ForImageClassification", side=224, **options):
    def build(library):
        return getattr(library, name + head)(getattr(library, name + "Config")(**options))

    return Architecture("transformers", build, (3, side, side), "pixel_values")


_segmenter = partial(_torchvision, weights_backbone=None)
_SMALL_VIT = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 384, "num_hidden_layers": 4}

ARCHITECTURES = {
    "timm/convnext_atto": _timm("convnext_atto"),
    "timm/convnextv2_atto": _timm("convnextv2_atto"),
    "timm/efficientnet_b0": _timm("tf_efficientnet_b0"),
    "timm/ghostnet": _timm("ghostnet_050"),
    "timm/hrnet": _timm("hrnet_w18_small"),
    "timm/levit": _timm("levit_128s", 224),
    "timm/mobilevit": _timm("mobilevit_xxs"),
    "timm/nfnet": _timm("nf_regnet_b0"),
    "timm/poolformer": _timm("poolformer_s12"),
    "timm/resnest": _timm("resnest14d"),
    "timm/swin": _timm("swin_tiny_patch4_window7_224", 224),
    "timm/xcit": _timm("xcit_nano_12_p16_224", 224),
    "smp/unet": _smp("Unet"),
    "smp/unet++": _smp("UnetPlusPlus"),
    "smp/fpn": _smp("FPN"),
    "smp/pspnet": _smp("PSPNet"),
    "smp/deeplabv3+": _smp("DeepLabV3Plus", "mobilenet_v2"),
    "smp/linknet": _smp("Linknet"),
    "smp/manet": _smp("MAnet"),
    "smp/pan": _smp("PAN"),
    "torchvision/densenet121": _torchvision("densenet121"),
    "torchvision/googlenet": _torchvision("googlenet", init_weights=True),
    "torchvision/mobilenet_v3": _torchvision("mobilenet_v3_small"),
    "torchvision/regnet_y": _torchvision("regnet_y_400mf"),
    "torchvision/shufflenet_v2": _torchvision("shufflenet_v2_x0_5"),
    "torchvision/squeezenet": _torchvision("squeezenet1_1"),
    "torchvision/swin_v2": _torchvision("swin_v2_t"),
    "torchvision/lraspp": _segmenter("lraspp_mobilenet_v3_large", input="input"),
    "torchvision/deeplabv3": _segmenter("deeplabv3_mobilenet_v3_large"),
    "monai/unet": _monai("UNet", 3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2),
    "monai/attention_unet": _monai("AttentionUnet", 3, 1, 2, (8, 16, 32), (2, 2)),
    "monai/basic_unet": _monai("BasicUNet", 2, shape=(1, 64, 64)),
    "monai/dynunet": _monai("DynUNet", 3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2]),
    "monai/highresnet": _monai("HighResNet", 2, shape=(1, 48, 48)),
    "monai/vnet": _monai("VNet", 2, shape=(1, 64, 64)),
    "monai/unetr": _monai("UNETR", 1, 2, 32, 8, 96, 192, 3, input="x_in", any_size=False),
    "transformers/beit": _transformers("Beit", use_relative_position_bias=True, **_SMALL_VIT),
    "transformers/bit": _transformers("Bit", side=128, depths=[1, 1, 1, 1]),
    "transformers/cvt": _transformers("Cvt", depth=[1, 2, 3]),
    "transformers/deit": _transformers("DeiT", **_SMALL_VIT),
    "transformers/focalnet": _transformers("FocalNet"),
    "transformers/glpn": _transformers("GLPN", "ForDepthEstimation", 128),
    "transformers/mobilenet_v2": _transformers("MobileNetV2", "ForSemanticSegmentation", 129),
    "transformers/yolos": _transformers("Yolos", "ForObjectDetection", 128, **_SMALL_VIT),
}


def case_of(name):
    library, build, shape, input, any_size = ARCHITECTURES[name]
    torch.manual_seed(0)
    model, x = build(import_module(library)), torch.randn(2, *shape)
    # With their first statistics, deep models give outputs near 0, which any tolerance would pass.
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model(torch.randn(8, *shape))
    sides = dict(enumerate(("depth", "height", "width")[1 - len(shape) :], 2)) if any_size else {}
    other = (3, *shape[:-1], shape[-1] + 32 * any_size)
    return Case(model.eval(), {input: x}, {input: {0: "batch", **sides}}, other)


def try_one(name):
    case, started = case_of(name), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = tapwise.export(
                case.model, (), Path(folder) / "b", kwargs=case.kwargs, dynamic=case.dynamic
            )
        except tapwise.TapwiseError as error:
            return Outcome("refused", " ".join(str(error).split()), time.perf_counter() - started)
        seconds = time.perf_counter() - started
        try:
            assert_exported(case, bundle)
        except tapwise.GuardError as error:
            return Outcome("refused", str(error), seconds)
        except AssertionError as error:
            return Outcome("wrong", " ".join(str(error).split()), seconds)
    return Outcome("verified", "", seconds)


def sweep(names):
    """Prints a table as it goes. Each model has a process of its own, so that memory does not add up."""
    print("| Architecture | Outcome | Export |\n|---|---|---|")
    outcomes = {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, outcome in zip(names, pool.map(try_one, names), strict=True):
            state, cause, seconds = outcomes[name] = outcome
            print(f"| `{name}` | {state}{cause and ': '}{cause} | {seconds:.0f} s |", flush=True)
    return outcomes


if __name__ == "__main__":
    sweep(sys.argv[1:] or [*ARCHITECTURES])
