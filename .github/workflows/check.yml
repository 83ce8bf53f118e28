# Runs `warpweft check` on Apple's and Microsoft's shader compilers, which no other test reaches. Not yet run.
name: check

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        include:
          # Metal, on a virtual GPU.
          - { runner: macos-latest, backend: metal, features: cli }
          # Direct3D 12 with DXC, on the software device WARP.
          - { runner: windows-latest, backend: dx12, features: "cli,static-dxc" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      WGPU_BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal
      - run: cargo +1.95.0 build --release --locked --no-default-features --features ${{ matrix.features }} --bin warpweft
      - run: target/release/warpweft check
      - run: target/release/warpweft check --portable
        if: ${{ !cancelled() }}
