"""The workflows' permissions, and their scripts, run against a local remote and a stand-in `gh`."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml
from repositories import commit, git
from support import ROOT

FILES = [*ROOT.glob(".github/workflows/*.yml"), *ROOT.glob("examples/workflows/*.yml")]
# The first major release of each action that runs on Node.js 24.
OLDEST_MAJORS = {
    "actions/checkout": 5,
    "actions/deploy-pages": 5,
    "actions/download-artifact": 7,
    "actions/setup-python": 6,
    "actions/upload-artifact": 6,
    "actions/upload-pages-artifact": 5,
    "mamba-org/setup-micromamba": 3,
}
# It answers from files, with the real jq, and notes what would have been sent.
GH = """#!/bin/bash
if [ "$2" = --paginate ]; then jq -r "$5" "$RUNNER_TEMP/${3##*/}.json"
else echo "$4 $5" >> "$RUNNER_TEMP/sent"; fi
"""


def step(file, name):
    jobs = yaml.safe_load((ROOT / file).read_text())["jobs"].values()
    (found,) = [x["run"] for job in jobs for x in job["steps"] if x.get("name") == name]
    return ["bash", "-eo", "pipefail", "-c", found]


each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parts[-3]}/{file.name}")


@each_file
def test_no_action_is_a_release_for_an_old_node(file):
    used = re.findall(r"uses: (\S+)@v(\d+)", file.read_text())
    assert used
    assert [action for action, major in used if int(major) < OLDEST_MAJORS[action]] == []


@each_file
def test_a_token_that_can_write_never_meets_code_from_a_pull_request(file):
    workflow = yaml.safe_load(file.read_text())
    triggers = workflow[True]  # YAML's reading of "on"
    assert "pull_request_target" not in triggers
    for job in workflow["jobs"].values():
        scripts = " ".join(each.get("run", "") for each in job["steps"])
        assert "${{" not in scripts  # so that no title or branch name becomes a command
        if "write" in job.get("permissions", workflow["permissions"]).values():
            assert "pull_request" not in triggers
            assert not {"pip", "nox", "python"} & set(scripts.split())
            checks_out = any("checkout" in each.get("uses", "") for each in job["steps"])
            assert not (checks_out and "workflow_run" in triggers)


@each_file
def test_a_workflow_reads_nothing_that_a_forks_pull_request_lacks(file):
    workflow = yaml.safe_load(file.read_text())
    assert not re.findall(r"\b(?:vars|secrets)[.\[]", str(workflow))


@pytest.mark.parametrize("name", ["gate.yml", "track.yml"])
def test_a_pasted_workflow_installs_from_the_address_at_its_top_or_asks_for_it(name, tmp_path):
    workflow = yaml.safe_load((ROOT / "examples" / "workflows" / name).read_text())
    steps = [each for job in workflow["jobs"].values() for each in job["steps"]]
    installs = [each for each in steps if "odearena @" in each.get("run", "")]
    (tmp_path / "pip").write_text('#!/bin/sh\necho "pip $*"\n')
    (tmp_path / "pip").chmod(0o755)

    def run(install, **edited):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        env |= workflow.get("env", {}) | edited | install.get("env", {})
        script = ["bash", "-e", "-c", install["run"]]
        return subprocess.run(script, env=env, capture_output=True, text=True)

    assert installs
    for install in installs:
        unedited = run(install)
        assert unedited.returncode == 1
        assert unedited.stdout.startswith(f"::error::Set ODEARENA at the top of {name}")
        edited = run(install, ODEARENA="file://localhost/odearena@abc")
        assert edited.returncode == 0
        assert edited.stdout == "pip install odearena @ git+file://localhost/odearena@abc\n"


def test_jobs_that_finish_together_keep_all_their_records(tmp_path):
    commit(tmp_path / "project", {"README": "a project", ".gitignore": "*.json"})
    git(tmp_path, "clone", "--bare", "project", "remote")
    script, jobs = step("examples/workflows/track.yml", "Add the records to the branch"), []
    for k in range(3):
        git(tmp_path, "clone", "--depth=1", (tmp_path / "remote").as_uri(), f"job-{k}")
        (tmp_path / f"temp-{k}" / "records").mkdir(parents=True)
        (tmp_path / f"temp-{k}" / "records" / f"{k}.json").write_text("{}")
    for k in range(3):
        env = os.environ | {"RUNNER_TEMP": str(tmp_path / f"temp-{k}"), "GITHUB_SHA": str(k)}
        jobs.append(subprocess.Popen(script, cwd=tmp_path / f"job-{k}", env=env))
    assert [each.wait() for each in jobs] == [0, 0, 0]

    git(tmp_path, "clone", "remote", "next")
    unpack = step("examples/workflows/track.yml", "Unpack the history")
    env = os.environ | {"RUNNER_TEMP": str(tmp_path)}
    subprocess.run(unpack, cwd=tmp_path / "next", env=env, check=True)
    found = sorted(each.name for each in (tmp_path / "history").rglob("*"))
    assert found == ["0.json", "1.json", "2.json", "records"]


@pytest.mark.skipif(not shutil.which("jq"), reason="no jq")
def test_the_comment_is_posted_once_and_then_updated(tmp_path):
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    heads = {7: ("abc", "fork/lib"), 8: ("abc", "other/lib"), 9: ("def", "fork/lib")}
    pulls = [
        {"number": k, "head": {"sha": s, "repo": {"full_name": r}}} for k, (s, r) in heads.items()
    ]
    (tmp_path / "pulls.json").write_text(json.dumps(pulls))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RUNNER_TEMP": str(tmp_path)}
    env |= {"GITHUB_REPOSITORY": "o/r", "HEAD_SHA": "abc", "HEAD_REPOSITORY": "fork/lib"}

    def run(*authors):
        body = "<!-- odearena -->\nearlier"
        comments = [{"id": k, "user": {"login": x}, "body": body} for k, x in enumerate(authors)]
        (tmp_path / "comments.json").write_text(json.dumps(comments))
        script = step(".github/workflows/comment.yml", "Post or update the comment")
        subprocess.run(script, env=env, check=True)
        return (tmp_path / "comment.md").read_text()

    assert run("someone").endswith("no verdict\n")
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate" / "summary.md").write_text("Passed $(touch ran)")
    assert run("someone", "github-actions[bot]").endswith("Passed $(touch ran)")
    sent = (tmp_path / "sent").read_text().splitlines()
    assert sent == ["POST repos/o/r/issues/7/comments", "PATCH repos/o/r/issues/comments/1"]
