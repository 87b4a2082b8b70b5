name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  linux:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq ffmpeg
      - run: make lint-scripts
      - run: make test
  # What a user does first, and the tests that depend on the file system: stored files, locks, renames and paths.
  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install .
      - run: surgnb demo --out "$RUNNER_TEMP/demo"
      - run: python -m pip install pytest
      - run: pytest -q tests/test_stored_models.py tests/test_cache.py tests/test_output_folders.py tests/test_tables.py
