# A user's install on each system. The whole suite is .ci/run, which needs root on Debian.
name: platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  journey:
    strategy:
      fail-fast: false
      matrix:
        # Of GitHub's Macs only the Intel ones can run a VM, and its Windows machines run no Linux container.
        os: [ubuntu-24.04, macos-15-intel, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: python -m pip install ".[mcp,secrets,server]" trustme

      - name: Allow the native backend
        if: runner.os == 'Linux'
        run: |
          stockade doctor --fix --yes --backend native
          python -m pip install ".[data,docker]"
      - name: Start Docker
        if: matrix.os == 'macos-15-intel'
        run: |
          brew install colima docker
          colima start --cpu 3 --memory 6
      - name: The demo, which builds the image on a Mac
        if: runner.os == 'Linux' || matrix.os == 'macos-15-intel'
        run: make demo

      - name: The journey, natively
        if: runner.os == 'Linux'
        run: python tests/platforms/journey.py the_demo files_and_signals snapshots ports projects the_command_line
        env:
          STOCKADE_BACKEND: native
      - name: The journey, in Docker
        if: runner.os == 'Linux' || matrix.os == 'macos-15-intel'
        run: python tests/platforms/journey.py
        env:
          STOCKADE_BACKEND: docker
      - name: The journey, as far as it goes with no engine
        if: matrix.os == 'macos-15' || runner.os == 'Windows'
        run: python tests/platforms/journey.py --no-engine
