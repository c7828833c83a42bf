# A tag such as v0.1.0 creates a release. A manual run only uploads artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        variant: [cpu, cu128, cu130]
        python: ["3.12", "3.13", "3.14", "3.15"]
        include:
          - { variant: cpu, image: cpu }
          - { variant: cu128, image: cuda12.8 }
          - { variant: cu130, image: cuda13.0 }
    env:
      VARIANT: ${{ matrix.variant }}
      PYTHON: ${{ matrix.python }}
      # PyTorch's manylinux_2_28 images add the CUDA toolkit, and have a C++20 compiler.
      IMAGE: pytorch/manylinux2_28-builder:${{ matrix.image }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Free disk space for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: |
          docker run --rm -i -v "$PWD:/project" -w /project -e VARIANT -e ABI="cp${PYTHON/./}" \
            -e AUDITWHEEL_PLAT=manylinux_2_28_x86_64 "$IMAGE" bash -eu <<'END'
          "/opt/python/$ABI-$ABI/bin/python" -m venv /venv
          source /venv/bin/activate
          pip install auditwheel build cmake ninja patchelf pybind11 'setuptools>=77'
          pip install --no-deps torch
          python -m release.wheel "$VARIANT"
          END
          docker image rm "$IMAGE"
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Check the wheel under the newest torch
        run: |
          pip install --no-cache-dir dist/*/*/*.whl
          deepembed doctor
          if [ "$VARIANT" != cpu ]; then python -I release/check_cuda_install.py; fi
      - name: Check the wheel under the oldest torch
        # That release has no build for 3.15.
        if: matrix.python != '3.15'
        run: |
          pip install --no-cache-dir "torch==$(sed -nE 's/^dependencies = .*"torch>=([0-9.]+)".*/\1/p' pyproject.toml)"
          deepembed doctor
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.variant }}-${{ matrix.python }}
          path: dist/**/*.whl
          if-no-files-found: error

  publish:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          path: dist
          merge-multiple: true
      - name: Add the indexes and the sdist
        run: |
          python -m release.index dist
          pip install build 'setuptools>=77'
          python -m build --sdist --no-isolation --skip-dependency-check
      - uses: actions/upload-artifact@v7
        with:
          name: index
          path: dist
      - name: Release
        if: github.event_name == 'push'
        env:
          GH_TOKEN: ${{ github.token }}
        # The sdist is named after the tag, so a tag that is not the package's version fails.
        run: >
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          "dist/deepembed_ext-${GITHUB_REF_NAME#v}.tar.gz" dist/*/*/*.whl
