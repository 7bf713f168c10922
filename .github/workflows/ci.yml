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
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        include:
          # These use Linux's resource limits and capabilities.
          - os: macos-latest
            options: >-
              --deselect tests/test_commands.py::test_too_many_rows_are_refused
              --deselect tests/test_faults.py::test_a_read_only_cache_is_used
          # These use POSIX signals, resource limits, bash or torchrun.
          - os: windows-latest
            options: >-
              --ignore tests/test_commands.py
              --ignore tests/test_faults.py
              --ignore tests/test_finetuning.py
              --ignore tests/test_package.py
              --ignore tests/test_review.py
              --deselect tests/test_report.py::test_a_spot_check_reaches_the_report_and_the_next_runs
              --ignore tests/test_review_server.py
              --ignore tests/test_review_tools.py
              --deselect tests/test_object_stores.py::test_ranks_share_out_the_reading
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
      - run: uv run pytest -q -n 2 --dist worksteal ${{ matrix.options }}
