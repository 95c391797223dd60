"""Reads and clones the user's repository. Nothing is written to it or to its working tree."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError

# A git hook sets these, and they would aim git at the user's own index.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")
_SUBMODULE_MODE = "160000"


def outside_git() -> dict[str, str]:
    """This process's environment, without the variables that tie git to one repository."""
    return {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}


def repository() -> Path:
    """The top folder of the repository that the current folder is in."""
    try:
        top = _git(Path.cwd(), "rev-parse", "--show-toplevel")
    except InputError as error:
        advice = "run it in a git repository, or give --base-python and --head-python"
        raise InputError(
            f"{Path.cwd()}: there are no refs to compare ({error}); {advice}"
        ) from None
    return Path(top.rstrip("\n")).resolve()


def commit_of(root: Path, ref: str, flag: str) -> str:
    """The hash of the commit that `ref` names. `flag` says in an error where the ref came from."""
    try:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except InputError:
        message = f"{flag} {ref}: {root} has no such commit"
        if _is_shallow(root):
            message += "; the clone is shallow, so fetch it first"
        raise InputError(message) from None


def _is_shallow(root: Path) -> bool:
    return _git(root, "rev-parse", "--is-shallow-repository").strip() == "true"


def require_whole_past(root: Path) -> None:
    """Raises InputError for a shallow clone."""
    if _is_shallow(root):
        advice = "run `git fetch --unshallow`, or give a workflow's checkout `fetch-depth: 0`"
        raise InputError(f"{root}: is a shallow clone, which lacks the earlier commits; {advice}")


class LogEntry(NamedTuple):
    """One commit, as git lists it."""

    id: str
    parents: list[str]
    time: int  # at which it was committed, in seconds since 1970
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:10]} {self.subject}"


def log(root: Path, *selection: str) -> list[LogEntry]:
    """The commits that `git rev-list` selects: the newest first, and no parent before its child."""
    fields = "--format=%H%x00%P%x00%ct%x00%s"
    text = _git(root, "rev-list", "--date-order", "--encoding=UTF-8", fields, *selection, "--")
    entries = []
    for line in text.split("\n"):
        if "\0" in line:  # git puts a heading of its own before each entry
            commit, parents, time, subject = line.split("\0", 3)
            entries.append(LogEntry(commit, parents.split(), int(time or 0), subject))
    return entries


def is_tracked(root: Path, path: Path) -> bool:
    return bool(_git(root, "--literal-pathspecs", "ls-files", "--", str(path.absolute())))


def ignored_files(root: Path, *patterns: str) -> list[Path]:
    """The files that git ignores, among those that match git's patterns for paths."""
    listed = _git(
        root, "ls-files", "--others", "--ignored", "--exclude-standard", "-z", "--", *patterns
    )
    return [root / name for name in listed.split("\0") if name]


def check_out(root: Path, commit: str, target: Path) -> None:
    """Puts a commit and its submodules into `target`.

    That is a clone and not an archive, since a build may ask git for the version.
    """
    _git(root, "clone", "--quiet", "--shared", "--no-checkout", str(root), str(target))
    try:
        _git(target, "cat-file", "-e", commit)
    except InputError:  # a shallow repository shares no objects, and a clone brings only branches
        _git(target, "fetch", "--quiet", "--update-shallow", "origin", commit)
    _git(target, "checkout", "--quiet", "--detach", commit)
    for entry in _git(target, "ls-files", "--stage", "-z").split("\0"):
        facts, _, path = entry.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and (root / path / ".git").exists():
            _, submodule_commit, _ = facts.split()
            check_out(root / path, submodule_commit, target / path)


def copy_working_tree(root: Path, target: Path) -> None:
    """Clones HEAD, and adds the uncommitted changes and the new files that git does not ignore."""
    check_out(root, commit_of(root, "HEAD", "--head"), target)
    changed = _git(root, "diff-index", "--name-only", "-z", "HEAD")
    untracked = _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    for name in filter(None, (changed + untracked).split("\0")):
        source = root / name
        copy = target / name
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            copy.unlink()
        if source.is_symlink() or source.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy, follow_symlinks=False)
        elif (source / ".git").exists():  # a submodule
            copy_working_tree(source, copy)


def _git(folder: Path, *words: str) -> str:
    """Runs git without hooks, and gives its output. It raises InputError if git fails."""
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
