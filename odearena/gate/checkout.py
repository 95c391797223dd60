"""Copies of the user's repository. Nothing is written to the repository or its working tree."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError


def outside_git() -> dict[str, str]:
    """The environment without what a git hook sets, which would aim git at the user's own index."""
    aimed = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")
    return {name: value for name, value in os.environ.items() if name not in aimed}


def repository() -> Path:
    try:
        return Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except InputError as error:
        advice = "run it in a git repository, or give --base-python and --head-python"
        raise InputError(
            f"{Path.cwd()}: there are no refs to compare ({error}); {advice}"
        ) from None


def commit_of(root: Path, ref: str, flag: str) -> str:
    try:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except InputError:
        advice = "; the clone is shallow, so fetch it first" * _is_shallow(root)
        raise InputError(f"{flag} {ref}: {root} has no such commit{advice}") from None


def _is_shallow(root: Path) -> bool:
    return _git(root, "rev-parse", "--is-shallow-repository").strip() == "true"


def require_whole_past(root: Path) -> None:
    if _is_shallow(root):
        advice = "run `git fetch --unshallow`, or give a workflow's checkout `fetch-depth: 0`"
        raise InputError(f"{root}: is a shallow clone, which lacks the earlier commits; {advice}")


class Logged(NamedTuple):
    id: str
    parents: list[str]
    time: int  # of the commit, in seconds since 1970
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:10]} {self.subject}"


def log(root: Path, *selection: str) -> list[Logged]:
    """The newest first, and no parent before its child."""
    fields = "--format=%H%x00%P%x00%ct%x00%s"
    text = _git(root, "rev-list", "--date-order", "--encoding=UTF-8", fields, *selection, "--")
    entries = (line.split("\0", 3) for line in text.split("\n") if "\0" in line)
    return [Logged(id, above.split(), int(time or 0), title) for id, above, time, title in entries]


def is_tracked(root: Path, path: Path) -> bool:
    return bool(_git(root, "--literal-pathspecs", "ls-files", "--", str(path.absolute())))


def ignored_files(root: Path, *patterns: str) -> list[Path]:
    """The files that git ignores, among those that match git's patterns for paths."""
    listed = _git(
        root, "ls-files", "--others", "--ignored", "--exclude-standard", "-z", "--", *patterns
    )
    return [root / name for name in listed.split("\0") if name]


def check_out(root: Path, commit: str, target: Path) -> None:
    """A clone and not an archive, since a build may ask git for the version."""
    _git(root, "clone", "--quiet", "--shared", "--no-checkout", str(root), str(target))
    try:
        _git(target, "cat-file", "-e", commit)
    except InputError:  # a shallow repository shares no objects, and a clone brings only branches
        _git(target, "fetch", "--quiet", "--update-shallow", "origin", commit)
    _git(target, "checkout", "--quiet", "--detach", commit)
    for entry in _git(target, "ls-files", "--stage", "-z").split("\0"):
        facts, _, path = entry.partition("\t")
        if facts.startswith("160000") and (root / path / ".git").exists():  # a submodule
            check_out(root / path, facts.split()[1], target / path)


def copy_working_tree(root: Path, target: Path) -> None:
    """With uncommitted changes and new files, and without what git ignores."""
    check_out(root, commit_of(root, "HEAD", "--head"), target)
    changed = _git(root, "diff-index", "--name-only", "-z", "HEAD")
    new = _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    for name in filter(None, (changed + new).split("\0")):
        source, copy = root / name, target / name
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            copy.unlink()
        if source.is_symlink() or source.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy, follow_symlinks=False)
        elif (source / ".git").exists():
            copy_working_tree(source, copy)


def _git(folder: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *words]
    try:
        done = subprocess.run(
            command, cwd=folder, env=outside_git(), capture_output=True, check=False
        )
    except FileNotFoundError:
        raise InputError("git is not installed") from None
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise InputError(f"git {words[0]}: {cause}")
    return os.fsdecode(done.stdout)
