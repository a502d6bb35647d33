#!/usr/bin/env bash
# The GPU tests and benchmarks, on data that they make. Each set's time limits add up to less than ten minutes.
# usage: launch/gpu_check.sh [images | large | tasks]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: PyTorch finds no CUDA device." >&2
    exit 2
fi

failed=0
part() {
    local seconds=$1
    shift
    echo "== $*"
    timeout "$seconds" "$python" "$@" || { echo "== failed or ran past $seconds s: $*" >&2; failed=1; }
}

case ${1:-images} in
images)
    part 200 -m pytest -q -m gpu -n 4
    part 40 benchmarks/depthwise.py
    part 340 benchmarks/throughput.py --rounds 1 --cases replknet31b resnet50_files vit_small --against timm+tuned
    ;;
large)
    part 100 benchmarks/activations.py
    part 480 benchmarks/language_model.py --rounds 1 --cases mfu offload
    ;;
tasks)
    part 180 benchmarks/registration.py
    part 180 benchmarks/inpainting.py
    part 180 benchmarks/self_supervised.py
    ;;
*)
    echo "error: there is no set '$1'. Known: images, large, tasks." >&2
    exit 2
    ;;
esac
exit $failed
