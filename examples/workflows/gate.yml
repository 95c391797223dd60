# Gates a library on its pull requests. comment.yml posts the summary.
# This runs a fork's code, so its token can only read.
name: gate

env:
  # Fill in odearena's public clone address and a commit, as in https://HOST/OWNER/odearena@COMMIT.
  # It stands here because a fork's pull request gets no variables or secrets of the repository.
  ODEARENA: ""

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
      - name: Install odearena
        run: |
          if [ -z "$ODEARENA" ]; then
            echo "::error::Set ODEARENA at the top of gate.yml to odearena's clone address and a commit."
            exit 1
          fi
          pip install "odearena @ git+$ODEARENA"
      - run: >-
          odearena regress -b bench/backend.py --base HEAD~1 --head HEAD
          --install "pip install ." --out "$RUNNER_TEMP/gate" --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: ${{ runner.temp }}/gate
