#!/usr/bin/env bash
# Runs the GPU tests and benchmarks, and writes one Markdown report. It needs no network, and dstrain need not be installed.
# usage: [PYTHON=python3] launch/gpu_check.sh [PART...] [--output OUTPUT/gpu_report.md] [--add] [--tiny]     (--help lists the parts)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$([ -x "$root/.venv/bin/python" ] && echo "$root/.venv/bin/python" || echo python3)}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$python" "$root/benchmarks/gpu_check.py" "$@"
