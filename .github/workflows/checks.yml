name: Checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # dependencies change while this project does not

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        job: [readme, package]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the git install clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15" # the default python3; uv provides 3.14
      - run: .ci/run ${{ matrix.job }}
        env:
          SCSTAB_BROWSER: google-chrome # preinstalled; Ubuntu packages Chromium only as a snap

  elsewhere:
    name: ${{ matrix.os }} ${{ matrix.uv-flags }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    # A pre-release that breaks is news, and no reason to block a change.
    continue-on-error: ${{ matrix.uv-flags != '' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, uv-flags: "" }
          - { os: windows-latest, uv-flags: "" }
          - { os: ubuntu-latest, uv-flags: --prerelease=allow }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: python -m pip install uv
      - run: uv run ${{ matrix.uv-flags }} scstab --demo
      - run: uv run ${{ matrix.uv-flags }} pytest
