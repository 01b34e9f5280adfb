name: Release

# A run by hand builds everything. A version tag also publishes it.
on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  BUILDER: cibuildwheel>=4.4,<5

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: base-sdist
          path: dist/*.tar.gz

  base:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: pipx run --spec "$BUILDER" cibuildwheel
        shell: bash
      - name: Test on the runner, as the build image's glibc is too old for llguidance
        if: runner.os == 'Linux'
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --only-binary :all: wheelhouse/*.whl
          cp --parents -r tests/__init__.py tests/tiny wheels/probe.py "$RUNNER_TEMP"
          cd "$RUNNER_TEMP" && venv/bin/python -m wheels.probe
      - uses: actions/upload-artifact@v7
        with:
          name: base-${{ matrix.os }}
          path: wheelhouse/*.whl

  check:
    needs: base
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: base-ubuntu-24.04
          path: wheelhouse
      - run: sudo apt-get update && sudo apt-get install -y qemu-user-static
      - run: for tool in abi3audit auditwheel uv; do pipx install "$tool"; done
      - run: python3 -m pip wheel --no-deps --wheel-dir peer llama-cpp-python
      - run: python3 wheels/check.py wheelhouse/*.whl --python 3.10 3.14 --peer peer/*.whl

  # MSVC cannot compile our kernels, so the Windows wheel is built on Linux. The Vulkan backend throws exceptions
  # that the package must catch, so it takes the same compiler.
  windows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y glslc
      - run: wheels/windows/build.sh && wheels/windows/build.sh vulkan
        shell: bash -el {0}
      - uses: actions/upload-artifact@v7
        with:
          name: base-windows
          path: wheelhouse/llamavision-*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: companion-vulkan-windows
          path: wheelhouse/llamavision_vulkan-*.whl

  check-windows:
    needs: windows
    runs-on: windows-2025
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          name: base-windows
          path: wheelhouse
      - name: Unpack llama.cpp, as some tests read its templates
        run: pip install scikit-build-core && python vendor/llama.cpp/fetch.py
      - run: pip install "$(echo wheelhouse/*.whl)[test]" && python -m pytest
      - name: Build from source with MSVC
        run: pip install --force-reinstall --no-deps . && python -m wheels.probe

  cuda-windows:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { companion: cuda12, toolkit: "12.8" }
          - { companion: cuda13, toolkit: "13.0" }
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v6
      - uses: ilammy/msvc-dev-cmd@v1
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          init-shell: powershell
          create-args: >-
            python=3.11 ninja cuda-version=${{ matrix.toolkit }}
            cuda-nvcc-impl cuda-cudart-dev cuda-nvml-dev libcublas-dev
      - run: python -m pip wheel --no-deps --wheel-dir wheelhouse ./wheels/${{ matrix.companion }}
        env:
          CMAKE_GENERATOR: Ninja
      - uses: actions/upload-artifact@v7
        with:
          name: companion-${{ matrix.companion }}-windows
          path: wheelhouse/*.whl

  cuda:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        companion: [cuda12, cuda13]
        include:
          - { companion: cuda12, toolkit: "12.8" }
          - { companion: cuda13, toolkit: "13.0" }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: pipx run --spec "$BUILDER" cibuildwheel --config-file wheels/companion.toml wheels/${{ matrix.companion }}
        env:
          CUDA_VERSION: ${{ matrix.toolkit }}
      - uses: actions/upload-artifact@v7
        with:
          name: companion-${{ matrix.companion }}-${{ matrix.os }}
          path: wheelhouse/*.whl

  jetpack6:
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v6
      - run: >-
          docker run --rm --volume "$PWD:/project" nvcr.io/nvidia/l4t-jetpack:r36.4.0
          sh -c 'apt-get update && apt-get install -y python3-venv && /project/wheels/jetpack6/build.sh'
      - uses: actions/upload-artifact@v7
        with:
          name: companion-jetpack6-ubuntu-24.04-arm
          path: wheelhouse/*.whl

  vulkan:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: pipx run --spec "$BUILDER" cibuildwheel --config-file wheels/vulkan/cibuildwheel.toml wheels/vulkan
      - uses: actions/upload-artifact@v7
        with:
          name: companion-vulkan-${{ matrix.os }}
          path: wheelhouse/*.whl

  # Each name has its own environment, as PyPI takes only one pending publisher for each.
  publish-companions:
    if: github.ref_type == 'tag'
    needs: [sdist, check, check-windows, cuda, cuda-windows, jetpack6, vulkan]
    strategy:
      fail-fast: false
      matrix:
        companion: [cuda12, cuda13, jetpack6, vulkan]
    runs-on: ubuntu-24.04
    environment: pypi-${{ matrix.companion }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: companion-${{ matrix.companion }}-*
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1

  # It comes last, so that no extra ever pins a version that is not there.
  publish:
    needs: publish-companions
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with: { pattern: base-*, path: dist, merge-multiple: true }
      - uses: pypa/gh-action-pypi-publish@release/v1
