#!/usr/bin/env bash
# Fine-tunes a segmentation model on a folder in the VOC layout. docs/fine-tuning.md explains each step.
# Start `tapwise serve`, and run this in an empty folder.
set -euo pipefail
here="$(dirname "$0")"

python "$here/draw.py" voc
tapwise datasets show voc
cp "$here"/*.yaml .

# The weights are random. For a model of your own, --weights names the checkpoint to start from.
tapwise export "$here/model.py:build" -o shapes --input input=batch:2,3,96,128 --processing processing.yaml
tapwise push shapes

tapwise train new_head.yaml --follow   # publishes shapes@2
tapwise train all_layers.yaml --follow # publishes shapes@3, as a candidate
tapwise evaluate shapes@2 shapes@3 voc --ignore-index 255
tapwise models promote shapes@3

tapwise infer shapes voc/JPEGImages/080.jpg -o mask.png
tapwise models download shapes -o tuned
