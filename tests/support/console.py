"""For the console's tests: models whose answers can be worked out by hand, and what a user does in a page."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from tests.support.models import Net

MARKUP = "<img src=x onerror=alert(1)>"
LONG = "a_very_long_name_with_nowhere_to_break_" * 3
CLASSES = [MARKUP, "green", LONG]
WIDE, NARROW = {"width": 1200, "height": 760}, {"width": 360, "height": 740}


def linear(rows, bias=0.0, rank=2):
    """A 1×1 convolution with these weights."""
    weight = torch.tensor(rows, dtype=torch.float32)
    layer = getattr(torch.nn, f"Conv{rank}d")(weight.shape[1], len(weight), 1)
    layer.weight.data, layer.bias.data = weight.view_as(layer.weight), torch.zeros(len(weight)) + bias
    return torch.nn.Sequential(layer)


class Detector(torch.nn.Module):
    """Finds the same two boxes in any picture."""

    def forward(self, x):
        zero = x.mean() * 0
        boxes = torch.tensor([[[4.0, 8, 16, 24], [20, 4, 30, 12]]])
        return {"boxes": boxes + zero, "scores": torch.tensor([[[0.9, 0], [0, 0.6]]]) + zero}


class Difference(torch.nn.Module):
    def forward(self, left, right):
        return (left - right).abs()


def models():
    """By name: the module, its sample and its processing."""
    x, classes = torch.rand(1, 3, 32, 32), {"kind": "classes", "classes": CLASSES}
    pooled = linear(np.eye(3) * 4).extend([torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()])
    boxes = {"kind": "boxes", "classes": [MARKUP, "dog"], "nms": 0.5, "logits": False}
    scan = {
        "input": {"fit": "tile", "orientation": "RAS", "window": [0, 1000]},
        "output": {"kind": "classes", "classes": ["background", "lesion"]},
    }
    return {
        "colours (v2)": (linear(np.eye(3)), [x], {"output": classes}),
        "swapped": (linear(np.eye(3)[[0, 2, 1]]), [x], {"output": classes}),
        "smaller": (linear(np.eye(3)), [torch.rand(1, 3, 8, 8)], {"output": classes}),
        "depth": (linear([[2, 0, 0]], 1.0), [x], {"output": {"kind": "depth"}}),
        "stats": (pooled, [x], {"output": classes}),
        "detector": (Detector(), [x], {"output": boxes}),
        "difference": (Difference(), [x, x / 2], {"output": {"kind": "image"}}),
        "scan": (linear([[0], [1]], torch.tensor([0.5, 0]), 3), [torch.rand(1, 1, 16, 16, 16)], scan),
        LONG: (Net(3, 2), [torch.rand(8, 3, 8, 8)], None),
    }


def stripes(widths=(48, 32, 16), height=64):
    """A red, a green and a blue stripe, and their class ids."""
    ids = np.repeat(np.arange(3, dtype=np.uint8), widths)[None].repeat(height, 0)
    return Image.fromarray(np.eye(3, dtype=np.uint8)[ids] * 255), Image.fromarray(ids)


def look_at(page, name):
    """Wide and narrow, nothing overflows or shows a backtick. TAPWISE_TEST_SCREENSHOTS is a folder."""
    overflowing = """() => [...document.querySelectorAll("body *:not(svg *, option, .matrix *)")].filter(
        (node) => node.getBoundingClientRect().right > document.documentElement.clientWidth + 1
            || node.matches(".card, td") && node.scrollWidth > node.clientWidth + 1
    ).map((node) => node.outerHTML.slice(0, 120))"""
    for size in (NARROW, WIDE):
        page.set_viewport_size(size)
        if folder := os.environ.get("TAPWISE_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{size['width']}.png", full_page=True)
        assert page.evaluate(overflowing) == []
    text = page.locator("body").inner_text()
    assert [word for word in ("`", "undefined", "null", "NaN", "[object") if word in text] == []


def press(page, name):
    """Tab to it, and Enter."""
    target = page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name)).first
    expect(target).to_be_enabled()
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            return page.keyboard.press("Enter")
    pytest.fail(f"the keyboard does not reach {name}")


def drop(page, *paths):
    """Through the browser's own drag and drop, which alone makes entries of folders."""
    expect(zone := page.locator(".drop").first).to_be_visible()
    place, session = zone.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": place["x"] + 20, "y": place["y"] + 20, "data": data}
        session.send("Input.dispatchDragEvent", event)


def pixel(page, across, down):
    """Of the result as it is shown, at shares of its width and height."""
    read = """(canvas, [x, y]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    return page.get_by_role("img", name="The result").evaluate(read, [across, down])[:3]


def downloaded(page, button):
    with page.expect_download(timeout=120_000) as started:
        page.get_by_role("button", name=button).click()
    return started.value.suggested_filename, Path(started.value.path()).read_bytes()


def fact(page, name):
    return page.locator(f"dl > [data-key='{name}'] dd")
