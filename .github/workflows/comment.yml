# Keeps one comment on a pull request up to date with the summary of the workflow named "gate".
# Its token can write, so it checks nothing out and runs nothing of the pull request's.
name: comment

on:
  workflow_run:
    workflows: [gate]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request'
      && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    concurrency: comment-${{ github.event.workflow_run.head_sha }}
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true # the comment then says that there is no verdict
        with:
          name: gate
          path: ${{ runner.temp }}/gate
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - name: Post or update the comment
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
          HEAD_REPOSITORY: ${{ github.event.workflow_run.head_repository.full_name }}
          RUN_URL: ${{ github.event.workflow_run.html_url }}
        run: |
          cd "$RUNNER_TEMP"
          {
            echo "<!-- odearena -->"
            echo "From [the gate's run]($RUN_URL) on $HEAD_SHA:"
            echo
            head -c 60000 gate/summary.md || echo "## odearena: no verdict"
          } > comment.md
          # A fork can write anything into the artifact, so GitHub says which pull request it is.
          # One that has moved on to another commit is left to that commit's run.
          api="repos/$GITHUB_REPOSITORY"
          pulls=$(gh api --paginate "$api/pulls" --jq '.[]
            | select(.head.sha == env.HEAD_SHA and .head.repo.full_name == env.HEAD_REPOSITORY)
            | .number')
          for pull in $pulls; do
            earlier=$(gh api --paginate "$api/issues/$pull/comments" --jq '.[]
              | select(.user.login == "github-actions[bot]")
              | select(.body | startswith("<!-- odearena -->"))
              | .id' | tail -n 1)
            if [ -n "$earlier" ]; then
              gh api --silent -X PATCH "$api/issues/comments/$earlier" -F body=@comment.md
            else
              gh api --silent -X POST "$api/issues/$pull/comments" -F body=@comment.md
            fi
          done
