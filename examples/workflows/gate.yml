# Gates a library on its pull requests. comment.yml posts the summary.
# This runs a fork's code, so its token can only read.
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
          python-version: "3.12"
      - run: pip install "odearena @ git+$ODEARENA"
        env:
          ODEARENA: ${{ vars.ODEARENA }}
      - run: >-
          odearena regress -b bench/backend.py --base HEAD~1 --head HEAD
          --install "pip install ." --out "$RUNNER_TEMP/gate" --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: ${{ runner.temp }}/gate
