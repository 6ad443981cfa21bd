"""Resizes and pads at the shapes that real models give them. All are float32."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    op: str
    arguments: dict[str, Any]

    def call(self, functional: Any, x: Any, **more: Any) -> Any:
        """`functional` is `torch.nn.functional` or `tapwise.ops`."""
        return getattr(functional, self.op)(x, **self.arguments, **more)


def _resize(name: str, shape: tuple[int, ...], size: tuple[int, ...], mode: str, **more: bool) -> Case:
    return Case(name, shape, "interpolate", {"size": size, "mode": mode, **more})


def _pad(name: str, shape: tuple[int, ...], amount: int, mode: str) -> Case:
    return Case(name, shape, "pad", {"pad": (amount,) * (2 * len(shape) - 4), "mode": mode})


CASES = [
    _resize("unet-up", (4, 64, 64, 64), (128, 128), "bilinear"),
    _resize("unet-up-corners", (2, 128, 56, 56), (112, 112), "bilinear", align_corners=True),
    _resize("fpn-up", (2, 256, 50, 68), (100, 136), "nearest"),
    _resize("segformer-decoder", (1, 256, 16, 16), (128, 128), "bilinear"),
    _resize("segformer-logits", (1, 150, 128, 128), (512, 512), "bilinear"),
    _resize("deeplab-logits", (1, 21, 65, 65), (513, 513), "bilinear", align_corners=True),
    _resize("depth-to-frame", (1, 1, 384, 672), (1080, 1920), "bicubic"),
    _resize("photo-bicubic", (1, 3, 1080, 1920), (224, 224), "bicubic", antialias=True),
    _resize("photo-bilinear", (1, 3, 768, 1024), (256, 341), "bilinear", antialias=True),
    _resize("frame-half", (4, 3, 720, 1280), (360, 640), "bilinear"),
    _resize("super-resolution-x2", (4, 3, 256, 256), (512, 512), "bicubic"),
    _resize("super-resolution-x4", (1, 3, 270, 480), (1080, 1920), "bicubic"),
    _resize("vit-positions", (1, 384, 37, 37), (32, 46), "bicubic"),
    _resize("odd-sizes", (2, 32, 65, 65), (129, 129), "bicubic"),
    _resize("volume-trilinear", (1, 16, 32, 32, 32), (64, 64, 64), "trilinear"),
    _resize("volume-nearest", (1, 32, 24, 24, 24), (48, 48, 48), "nearest"),
    _pad("reflect-features", (4, 64, 128, 128), 1, "reflect"),
    _pad("reflect-photo", (4, 3, 512, 512), 3, "reflect"),
    _pad("replicate-features", (2, 32, 192, 192), 2, "replicate"),
    _pad("replicate-volume", (1, 16, 64, 64, 64), 1, "replicate"),
]
