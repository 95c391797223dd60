name: gate

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  regress:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # the merge commit, and the base as its first parent
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install nox
      # Each side gets the versions that it pins, so an upgrade is gated like any other change.
      - run: >-
          nox -s regress -- --base HEAD~1 --head HEAD --profile quick
          --install "pip install --constraint constraints.txt ."
          --out "$RUNNER_TEMP/gate" --markdown "$GITHUB_STEP_SUMMARY"
          --junit "$RUNNER_TEMP/gate/junit.xml"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: ${{ runner.temp }}/gate
