name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is Apple Silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: bash .ci/run
      # The tests pass without Metal too, and not every macOS runner has it.
      - name: Say whether Metal ran
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        shell: bash
        run: |
          .venv/bin/python -m tests.metal | tee metal.txt "$GITHUB_STEP_SUMMARY"
          grep -q '^Metal ran' metal.txt || echo "::warning title=No Metal::$(cat metal.txt)"
