#!/usr/bin/env bash
# Learns on a laptop whether a model fits a TPU, and what a pass would cost there: compile_for_tpu.sh BUNDLE
# It needs the compiler, from `pip install ".[tpu]"`, and no TPU.
set -euo pipefail

tapwise compile "$1" --target tpu:v5e --shape batch=8
