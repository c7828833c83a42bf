#!/usr/bin/env bash
# Builds for the GPU present, tests the kernels, checks them with compute-sanitizer, tunes the
# recurrent dispatch table and times everything. It installs nothing, ends within 9 minutes, and runs
# every stage whichever others fail.
#
#   benchmarks/gpu.sh              logs and results go to $OUT, by default build/gpu-results
#   benchmarks/gpu.sh STAGE ...    only these of: build parity sanitize tune layers bench
#   benchmarks/gpu.sh --rehearse   with no GPU: emulated kernels and CPU timings
#
# It needs nvcc, cmake 3.25.2 or later and ninja,
# and a python with torch, numpy, tqdm, pybind11, pytest and pytest-xdist.
set -uo pipefail
cd "$(dirname "$0")/.."

out=${OUT:-build/gpu-results}
python=${PYTHON:-python}
# Prefer the cmake and ninja of the Python environment.
PATH=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
mkdir -p "$out"
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
deadline=$((SECONDS + 530))

if [[ ${1:-} == --rehearse ]]; then
  architecture=90 targets="all test_libraries" parity=(-k emulated_tf32) device=cpu
  stages="build parity sanitize bench"
  sanitizer() { shift && "$@"; }
else
  architecture=native targets=all parity=(-m cuda) device=cuda
  stages=${*:-build parity sanitize tune layers bench}
  # Without the caching allocator, each tensor is a separate allocation with exact bounds.
  sanitizer() {
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
      --kernel-name kns=deepembed --report-api-errors no "${@:2}"
  }
fi

build() {
  DEEPEMBED_CUDA=1 CUDAARCHS=$architecture cmake -S . -B build/gpu -G Ninja \
    -DPython_EXECUTABLE="$(command -v "$python")" -DDEEPEMBED_TESTING=ON -DCMAKE_CUDA_FLAGS=-lineinfo &&
    cmake --build build/gpu --target $targets
}

# The later stages run on the new table.
tune() {
  "$python" -m benchmarks.gpu.tune_recurrent "$out/recurrent_dispatch.json" &&
    cp "$out/recurrent_dispatch.json" deepembed_ext/ops/
}
export -f build sanitizer tune
export PYTHONUNBUFFERED=1 architecture targets python out

# run_stage NAME[/SUBSTAGE] SECONDS COMMAND...
run_stage() {
  [[ " $stages " == *" ${1%/*} "* ]] || return 0
  local name=${1#*/} limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start_time=$SECONDS
  timeout --kill-after 3 $((limit > 1 ? limit : 1)) bash -c '"$@"' bash "${@:3}" >"$logs/$name" 2>&1
  local status=$? result=ok
  if ((status != 0)); then
    ((status == 124)) && result="TIMED OUT" || result=FAILED
    tail -n 15 "$logs/$name"
  fi
  { echo "== $name" && cat "$logs/$name"; } >>"$out/${1%/*}.log"
  printf '%-10s %-9s %3d s\n' "$name" "$result" $((SECONDS - start_time)) >>"$logs/summary"
}

run_stage build 200 build
# The checks share the GPU. doctor's cases are small, and cover every kernel.
(
  export OMP_NUM_THREADS=2
  run_stage parity 150 "$python" -m pytest -q --tb=short -n logical --maxprocesses 8 "${parity[@]}" \
    python_tests/parity python_tests/training &
  run_stage sanitize/memcheck 150 sanitizer memcheck "$python" -m deepembed_ext doctor &
  run_stage sanitize/racecheck 150 sanitizer racecheck "$python" -m deepembed_ext doctor &
  wait
)
run_stage tune 150 tune
run_stage layers 120 "$python" -m benchmarks.gpu.layers "$out/layers.json"
run_stage bench 300 "$python" -m deepembed_ext bench step/ loop/ bag/ sparse/ --device $device \
  --rounds 5 --json "$out/bench.json"

grep -hsE '^(\||processor)' "$logs/layers" "$logs/bench"
echo && cat "$logs/summary" && echo "Logs and JSON are in $out"
! grep -qE 'FAILED|TIMED OUT' "$logs/summary"
