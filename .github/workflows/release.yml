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
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - name: Run the README's example from the wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/user"
          "$RUNNER_TEMP/user/bin/pip" install dist/*.whl torch timm
          awk '/^...python$/ { on = 1; next } on && /^...$/ { exit } on' README.md > "$RUNNER_TEMP/example.py"
          "$RUNNER_TEMP/user/bin/python" "$RUNNER_TEMP/example.py"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl

  publish:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
