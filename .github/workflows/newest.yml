name: newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install nox && nox -s newest -- -m "slow or not slow"

  resolve:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install nox && nox -s resolve

  regress:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install the pinned releases, and beside them the newest
        run: |
          pip install --constraint constraints.txt .
          python -m venv "$RUNNER_TEMP/newest"
          "$RUNNER_TEMP/newest/bin/pip" install .
          # Past the bounds in pyproject.toml too, to learn whether they can be raised.
          "$RUNNER_TEMP/newest/bin/pip" install --upgrade jax diffrax scipy torch torchdiffeq
      - run: >-
          odearena regress --head-python "$RUNNER_TEMP/newest" --profile quick
          --out "$RUNNER_TEMP/gate" --markdown "$GITHUB_STEP_SUMMARY"
          --junit "$RUNNER_TEMP/gate/junit.xml"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: newest
          path: ${{ runner.temp }}/gate
