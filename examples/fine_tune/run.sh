#!/usr/bin/env bash
# Fine-tunes a segmentation model on a folder of images. Start `tapwise serve`, and run this in an empty folder.
set -euo pipefail
here="$(dirname "$0")"

python "$here/draw.py" pictures
# For a model of your own, --weights names the checkpoint to start from.
tapwise export "$here/model.py:build" -o shapes --input input=batch:2,3,96,128 --processing "$here/processing.yaml"
tapwise push shapes
cp "$here/job.yaml" .
tapwise train job.yaml --follow
tapwise infer shapes pictures/images/000.jpg -o mask.png
tapwise models download shapes -o tuned
