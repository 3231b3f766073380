#!/usr/bin/env bash
# Work for a borrowed GPU. Each command needs no install, stops within 8 minutes, and saves to $OUT.
#
#   bash bench/gpu.sh tests    the GPU tests
#   bash bench/gpu.sh bench    the headline benchmark, then the tile search; run again to go on
#
# REHEARSE=1 runs the same commands at tiny sizes, without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
OUT="${OUT:-gpu-results}"
mkdir -p "$OUT"

tests=(-m gpu) bench=(--jobs 6) tune=()
if [[ -n "${REHEARSE:-}" ]]; then
    tests=(-k test_through_inductor)
    bench=(--jobs 1 --preset tiny --only causal --rounds 2) tune=(--rehearse --limit 1)
fi
python -c "import xdist" 2>/dev/null && [[ -z "${REHEARSE:-}" ]] && tests+=(-n 8)

case "${1:-}" in
tests)
    timeout --signal=INT 470 python -m pytest -v --tb=short "${tests[@]}" 2>&1 | tee "$OUT/tests.log"
    ;;
bench)
    timeout 300 python -m bench --minutes 4.5 --output "$OUT/results.json" "${bench[@]}"
    status=$?
    timeout 175 python -m bench.tune --minutes 2.7 --output "$OUT/tiles.json" "${tune[@]}" && exit $status
    ;;
*)
    echo "usage: bash bench/gpu.sh tests|bench" >&2
    exit 2
    ;;
esac
