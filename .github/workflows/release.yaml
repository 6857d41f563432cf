# Builds the wheels and the images. A tag also makes a draft release, which a person publishes.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: amd64, runner: ubuntu-24.04, gpus: vulkan}
          - {name: amd64-cuda, runner: ubuntu-24.04, gpus: vulkan cuda}
          - {name: arm64, runner: ubuntu-24.04-arm, gpus: vulkan}
          - {name: macos, runner: macos-15, gpus: ""}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
      - run: make wheel GPUS="${{ matrix.gpus }}"
      - run: make test-wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: dist/*.whl

  image:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        include:
          - {wheel: amd64, runner: ubuntu-24.04, variant: cpu}
          - {wheel: amd64, runner: ubuntu-24.04, variant: vulkan}
          - {wheel: amd64-cuda, runner: ubuntu-24.04, variant: cuda}
          - {wheel: arm64, runner: ubuntu-24.04-arm, variant: cpu}
          - {wheel: arm64, runner: ubuntu-24.04-arm, variant: vulkan}
    runs-on: ${{ matrix.runner }}
    env:
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ matrix.wheel }}
          path: dist
      - run: docker build --build-context wheel=dist --build-arg VARIANT -t "puna:$VARIANT" .
      - run: docker run --rm "puna:$VARIANT" --version | grep '^CPU:'
      - run: docker save "puna:$VARIANT" | zstd -o "puna-$VARIANT-$(uname -m).tar.zst"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.wheel }}-${{ matrix.variant }}
          path: puna-*.tar.zst

  release:
    if: github.ref_type == 'tag'
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "" ./*
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
