name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - uses: actions/setup-node@v6
        with:
          node-version-file: .node-version
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        include:
          # These use POSIX signals.
          - os: windows-latest
            options: >-
              --ignore tests/e2e/test_review.py
              --ignore tests/e2e/test_review_tools.py
              --ignore tests/review/test_review_server.py
              --deselect tests/e2e/test_report.py::test_a_spot_check_reaches_the_report_and_the_next_runs
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - run: git config --global core.autocrlf false # Stored fixtures are compared by their bytes.
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - run: uv sync --locked
      - run: uv run playwright install --with-deps chromium
      - run: uv run coteach demo
      - run: uv run pytest -q -n 2 --dist loadfile ${{ matrix.options }}
