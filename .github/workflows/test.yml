name: Test and build the site

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The runners have no GPU, and the CPU build of PyTorch is far smaller.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  # With no TCM_DATA, the presets run on generated annotations.
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make test
      - uses: quarto-dev/quarto-actions/setup@v2
      - run: make docs
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: _docs

  # This job has never been run. It tests the library, and leaves the notebooks to the job above.
  library:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install ".[dev]"
      - run: pytest --quiet --numprocesses 2 -m "not slow" --ignore tests/test_source.py
