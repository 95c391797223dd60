"""Puts the commits of tracked records in order, and chooses those that a history shows."""

from collections.abc import Sequence

from odearena.store.record import Commit, Record


def in_order(commits: Sequence[Commit]) -> list[Commit]:
    """The commits in the order of their branch. Of one that is given twice, the last is kept."""
    by_id = {commit.id: commit for commit in commits}
    return sorted(by_id.values(), key=lambda commit: (commit.time, commit.depth, commit.id))


def latest(records: Sequence[Record], count: int) -> list[Record]:
    """The records whose heads are the latest `count` commits."""
    heads = in_order([record.head for record in records])
    kept = {commit.id for commit in heads[-count:]}
    return [record for record in records if record.head.id in kept]


def on_branch(records: Sequence[Record]) -> list[Record]:
    """The records without those of commits that a forced push has dropped.

    Such a commit is missing from a later record that spans its depth, or builds on one that is.
    """
    chained = [record for record in records if record.purpose == "chain"]
    dropped = _passed_over(chained)
    base_of = {record.head.id: record.base.id for record in chained if record.base}

    # The latest job's commit is on the branch, and so are all that it builds on.
    commit = chained[-1].head.id if chained else None
    while commit:
        dropped.discard(commit)
        commit = base_of.pop(commit, None)

    for record in sorted(chained, key=lambda record: record.head.depth):
        if base_of.get(record.head.id) in dropped:
            dropped.add(record.head.id)
    return [record for record in records if record.head.id not in dropped]


def _passed_over(chained: Sequence[Record]) -> set[str]:
    """The recorded commits that a later record should list among its commits, and does not."""
    heads_at_depth: dict[int, set[str]] = {}
    passed_over: set[str] = set()
    for record in chained:
        lists_all_its_commits = record.count <= len(record.commits)
        if record.base and lists_all_its_commits:
            listed = {commit for commit, _ in record.commits}
            for depth in range(record.base.depth + 1, record.head.depth + 1):
                passed_over |= heads_at_depth.get(depth, set()) - listed
        heads_at_depth.setdefault(record.head.depth, set()).add(record.head.id)
    return passed_over
