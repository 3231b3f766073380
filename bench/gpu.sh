#!/usr/bin/env bash
# Work for a borrowed GPU. Each command needs no install, stops within 8 minutes, and saves to $OUT.
#
#   bash bench/gpu.sh tests    the GPU tests
#   bash bench/gpu.sh bench    the benchmark, headline rows first; run it again to go on
#   bash bench/gpu.sh tune     the tile search; likewise
#
# REHEARSE=1 runs the same commands at tiny sizes, without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
OUT="${OUT:-gpu-results}"
kept="${KEPT:-build/gpu}" # $OUT may be emptied between commands
mkdir -p "$OUT" "$kept/site/attn_rewrite-0.dist-info"

# torch finds a backend by its entry point, which only an install would otherwise write.
info="$kept/site/attn_rewrite-0.dist-info"
printf 'Metadata-Version: 2.1\nName: attn-rewrite\nVersion: 0\n' >"$info/METADATA"
sed -n '/torch_dynamo_backends/,/^$/{s/project.entry-points.//; s/"//g; p}' pyproject.toml >"$info/entry_points.txt"
export PYTHONPATH="$PWD:$(realpath "$kept/site")${PYTHONPATH:+:$PYTHONPATH}"

tests=(-m gpu) bench=(--jobs 16) tune=()
if [[ -n "${REHEARSE:-}" ]]; then
    tests=(tests/test_backend.py -k 'test_through_inductor and auto')
    bench=(kernels --preset tiny --only causal --peers eager ours --rounds 2) tune=(--limit 1)
elif python -c "import xdist" 2>/dev/null; then
    tests+=(-n 16)
fi

case "${1:-}" in
tests) timeout --signal=INT 470 python -m pytest -v --tb=short "${tests[@]}" 2>&1 | tee "$kept/tests.log" ;;
bench) timeout 470 python -m bench "${bench[@]}" --minutes 6 --output "$kept/results.json" ;;
tune) timeout 470 python -m bench.tune --minutes 6 --output "$kept/tiles.json" "${tune[@]}" ;;
*)
    echo "usage: bash bench/gpu.sh tests|bench|tune" >&2
    exit 2
    ;;
esac
status=$?
find "$kept" -maxdepth 1 -type f -exec cp {} "$OUT" \;
exit $status
