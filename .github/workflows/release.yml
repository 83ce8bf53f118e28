# Packages the desktop app and the command for each system. Not yet run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest runner, since a program needs the C library that it was built with, or a later one.
          - { runner: ubuntu-22.04, system: linux-x86_64, features: desktop }
          - { runner: windows-latest, system: windows-x86_64, features: "desktop,static-dxc" }
          - { runner: macos-latest, system: macos-arm64, features: desktop }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal
      - run: cargo +1.95.0 build --release --locked --features ${{ matrix.features }} --bin warpweft --bin warpweft-desktop
      - run: .github/packaging/package ${{ matrix.system }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: target/packages/*
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: package
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum warpweft-* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes warpweft-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
