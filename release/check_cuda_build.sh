#!/usr/bin/env bash
# Builds the sdist, then a CUDA wheel from it, and loads that. Needs nvcc, but no GPU.
#
# The first PYTHON builds, and needs build, cmake, ninja, pybind11 and setuptools. The wheel is then
# loaded under each PYTHON's torch, which must be a CUDA build. No environment is modified.
set -euo pipefail

build_python=${1:?usage: $0 PYTHON [PYTHON ...], all of one Python release}
root=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

# Given no --wheel, build makes the wheel from the sdist. Only device code is optimized, which halves
# the time: `make test` covers the optimized host code.
CMAKE_BUILD_TYPE=None DEEPEMBED_CUDA=1 DEEPEMBED_FORBID_SPILLS=1 CUDAARCHS="${CUDAARCHS:-90-real}" \
  "$build_python" -m build --no-isolation --outdir "$work_directory/dist" "$root"

# An environment that contains only the wheel, and imports the other packages from each PYTHON.
"$build_python" -m venv "$work_directory/venv"
python=$work_directory/venv/bin/python
"$python" -m pip install --quiet --no-deps "$work_directory"/dist/*.whl
"$build_python" "$root/release/report_kernels.py" "$work_directory"/venv/lib/*/site-packages/deepembed_ext/libdeepembed_cuda.so
print_site_packages='import site; print(site.getsitepackages()[0])'
for torch_python in "$@"; do
  "$torch_python" -c "$print_site_packages" >"$("$python" -c "$print_site_packages")/torch.pth"
  "$python" -I "$root/release/check_cuda_install.py"
  "$python" -I -m deepembed_ext doctor
done
