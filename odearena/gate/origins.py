"""What each side really imported, and whether the two were different at all."""

from collections.abc import Iterator
from pathlib import Path

from odearena.gate.side import Side


def imported_lines(base: Side, head: Side) -> Iterator[str]:
    """For the packages that came from different places. run.json has all of them."""
    before, after = (side.run.about.get("imported", {}) for side in (base, head))
    brought = (base.version.provides | head.version.provides) - {"odearena"}  # the refs say that
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name], after[name]
        if old["version"] != new["version"] or (name in brought and old != new):
            yield f"Imported {name}: base {_shown(old)}; head {_shown(new)}"


def sameness_warnings(base: Side, head: Side, *, environments: bool) -> Iterator[str]:
    """`environments`: the user meant the sides to differ in what is installed."""
    before, after = (side.run.about.get("imported", {}) for side in (base, head))
    same = {name for name in before.keys() & after.keys() if before[name] == after[name]}
    missed = sorted(
        name
        for name in same
        if name in base.version.provides | head.version.provides
        or _in_working_tree(Path(before[name]["path"]), base.version.root)
    )
    for name in missed:
        yield (
            f"Both sides imported the same {name}, {_shown(before[name])}, and not their own, so "
            "no change in it was measured."
        )
    shared = (before.keys() | after.keys()) - {"odearena"}
    if environments and not missed and shared <= same and before:
        yield (
            "Both sides imported the same packages, from the same paths and at the same versions, "
            "so no change in a library was measured."
        )
    commits = [side.run.about["commit"] for side in (base, head)]
    unchanged = commits[0].get("id") == commits[1].get("id")
    alike = all(
        before[name]["version"] == after[name]["version"] for name in before.keys() & after.keys()
    )
    if base.version.root and unchanged and alike and not any(each.get("dirty") for each in commits):
        yield "Both sides are the same commit; name another with --base."


def _in_working_tree(path: Path, root: Path | None) -> bool:
    """As an editable install is, and a package in a venv there is not."""
    return bool(root and path.is_relative_to(root) and "site-packages" not in path.parts)


def _shown(origin: dict[str, str]) -> str:
    return f"{origin['version'] or 'no version'} from {origin['path']}"
