#!/usr/bin/env bash
# Usage: run.sh LOG_PATH [--stages NAME...] [--timeout SECONDS]
set -eu
source "$(dirname "$0")/activate.sh"
exec python3 "$GPU_BUNDLE_PROJECT/scripts/gpu_bundle/run_stages.py" "$@"
