#!/usr/bin/env bash
# Fine-tunes a pretrained DINOv2 on handwritten digits. It needs scikit-learn and Tapwise's `hf` extra.
# Start `tapwise serve`, and run this in an empty folder.
set -euo pipefail
here="$(dirname "$0")"

python "$here/save_digits.py" digits
cp "$here"/*.yaml .

tapwise export hf:facebook/dinov2-small -o dino --processing processing.yaml --formats onnx \
  --classes zero,one,two,three,four,five,six,seven,eight,nine
tapwise push dino

tapwise train new_head.yaml --follow   # publishes dino@2
tapwise train all_layers.yaml --follow # publishes dino@3, as a candidate
tapwise evaluate dino@2 dino@3 digits --split test
tapwise models promote dino@3
