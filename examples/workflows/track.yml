# Records each commit of main on the branch odearena-history, and publishes the page.
# The jobs that run the project's code can only read, and those that can write run none of it.
name: track

env:
  # Fill in odearena's public clone address and a commit, as in https://HOST/OWNER/odearena@COMMIT.
  ODEARENA: ""

on:
  push:
    branches: [main]

permissions: {}

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install odearena
        run: |
          if [ -z "$ODEARENA" ]; then
            echo "::error::Set ODEARENA at the top of track.yml to odearena's clone address and a commit."
            exit 1
          fi
          pip install "odearena @ git+$ODEARENA"
      - name: Unpack the history
        shell: bash
        run: |
          mkdir -p "$RUNNER_TEMP/history/records"
          if git rev-parse --quiet --verify origin/odearena-history; then
            git archive origin/odearena-history | tar -x -m -C "$RUNNER_TEMP/history"
          fi
          touch "$RUNNER_TEMP/unpacked"
      - run: >-
          odearena track "$RUNNER_TEMP/history" -b bench/backend.py
          --install "pip install ." --markdown "$GITHUB_STEP_SUMMARY"
      - name: Leave only the new records
        if: ${{ !cancelled() }} # a commit at which every row fails is recorded too
        run: find "$RUNNER_TEMP/history" -type f ! -newer "$RUNNER_TEMP/unpacked" -delete
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: records
          path: ${{ runner.temp }}/history/records
          if-no-files-found: error
          overwrite: true

  keep:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: records
          path: ${{ runner.temp }}/records
      - name: Add the records to the branch
        shell: bash
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          git switch --orphan odearena-history
          mkdir records
          cp "$RUNNER_TEMP"/records/*.json records
          git add records
          git commit --message "Record $GITHUB_SHA"
          # No two records have one name, so a job that loses the race rebases without a conflict.
          for attempt in $(seq 10); do
            if git fetch origin odearena-history; then git rebase FETCH_HEAD; fi
            if git push origin odearena-history; then exit 0; fi
            sleep $((RANDOM % attempt))
          done
          exit 1

  page:
    needs: keep
    if: ${{ !cancelled() && needs.keep.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
    concurrency: odearena-page
    steps:
      - uses: actions/checkout@v7 # for odearena-gate.toml
        with:
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          ref: odearena-history
          path: odearena-history
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install odearena
        run: |
          if [ -z "$ODEARENA" ]; then
            echo "::error::Set ODEARENA at the top of track.yml to odearena's clone address and a commit."
            exit 1
          fi
          pip install "odearena @ git+$ODEARENA"
      - run: |
          odearena history odearena-history --out "$RUNNER_TEMP/site"
          cp "$RUNNER_TEMP/site/history.html" "$RUNNER_TEMP/site/index.html"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: ${{ runner.temp }}/site

  publish:
    needs: page
    if: ${{ !cancelled() && needs.page.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    concurrency: odearena-publish
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v5
        id: deployment
