name: CI
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {python: "3.11", versions: lowest}
          - {python: "3.13", versions: newest}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}"}
      - name: Install the lowest versions that pyproject.toml allows, and hold pip to them
        if: matrix.versions == 'lowest'
        run: |
          python -m venv .venv
          pipx run uv pip install --resolution lowest-direct -r pyproject.toml --extra lora --extra transformers
          .venv/bin/pip freeze > "$RUNNER_TEMP/lowest.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/lowest.txt" >> "$GITHUB_ENV"
      - run: scripts/setup
      - run: .venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/lint-imports
      - run: .venv/bin/mypy
        if: matrix.versions == 'newest'
      # The public samples are not in the repository, so the tests that read them are skipped.
      - run: scripts/test --all
        env: {GIGATRAIN_NEED_CUDA: "1"}

  package:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pipx run build
      - run: python3 -m venv "$RUNNER_TEMP/user" && "$RUNNER_TEMP/user/bin/pip" install dist/*.whl
      - run: cd "$RUNNER_TEMP" && user/bin/gigatrain demo
      - name: Run it with the lowest versions too, some of which the extras rule out
        run: |
          pipx run uv pip install --python "$RUNNER_TEMP/user" --reinstall --resolution lowest-direct -r pyproject.toml
          mkdir "$RUNNER_TEMP/lowest" && cd "$RUNNER_TEMP/lowest"
          ../user/bin/gigatrain fit --help && ../user/bin/gigatrain demo
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}
