name: CI
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {python: "3.11", pins: "torch==2.11.* torchvision==0.26.*"}
          - {python: "3.13", pins: "torch"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}"}
      - run: python -m venv .venv && .venv/bin/pip install ${{ matrix.pins }}
      - run: scripts/setup
      - run: .venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/lint-imports
      - run: .venv/bin/mypy
        if: matrix.python == '3.13'
      # The public samples are not in the repository, so the tests that read them are skipped.
      - run: scripts/test

  package:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build
      - run: python3 -m venv "$RUNNER_TEMP/user" && "$RUNNER_TEMP/user/bin/pip" install dist/*.whl
      - run: cd "$RUNNER_TEMP" && user/bin/gigatrain demo
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}
