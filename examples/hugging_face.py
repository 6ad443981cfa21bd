"""Exports a Hugging Face model, serves it and calls it: python hugging_face.py PHOTO

Start `tapwise serve` first. It needs the `hf` extra, and downloads 88 MB.
"""

import subprocess
import sys

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import tapwise

NAME = "facebook/dinov2-small"

subprocess.run(["tapwise", "export", f"hf:{NAME}", "-o", "dino"], check=True)
inputs = AutoImageProcessor.from_pretrained(NAME)(Image.open(sys.argv[1]), return_tensors="pt")

with tapwise.Client() as client:
    version = client.push("dino")
    served = client.infer(version, inputs)["pooler_output"]

with torch.no_grad():
    local = AutoModel.from_pretrained(NAME)(**inputs).pooler_output
error = (served - local).abs().max() / local.abs().max()
print(f"{version} gives {list(served.shape)}, within {error:.1e} of PyTorch")
