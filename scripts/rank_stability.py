"""Makes the default run several times, and looks for two backends that change places.

Exits with 1 if one run's table calls a pair different, and another has them the other way round.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from itertools import permutations
from pathlib import Path

from odearena.report.evidence import gathered, grouped, having
from odearena.report.ranking import defeats, ranked
from odearena.store.run import Run

TABLE = ("problem", "measure", "kind", "setup")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results/local/rank-stability"))
    args = parser.parse_args()
    called: set[tuple[str, str, str]] = set()  # table, winner, loser
    ahead: dict[tuple[str, str, str], int] = defaultdict(int)
    for number in range(1, args.runs + 1):
        if not ((folder := args.out / str(number)) / "report.md").exists():  # else it is finished
            command = [sys.executable, "-m", "odearena", "run", "--out", str(folder), "--overwrite"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        ok = having(gathered([Run.load(folder)]).rows, status="ok")
        ok = [row | {"kind": "all"} if row["measure"] == "fit" else row for row in ok]
        for rows in map(ranked, grouped(ok, *TABLE)):
            names, loses = [row["backend"] for row in rows], defeats(rows)
            for i, j in permutations(range(len(rows)), 2):
                pair = (", ".join(rows[0][name] for name in TABLE), names[i], names[j])
                ahead[pair] += i < j
                called |= {pair} if loses[j, i] else set()
    swapped = sorted(pair for pair in called if ahead.get((pair[0], pair[2], pair[1])))
    for where, winner, loser in swapped:
        print(f"{where}: {winner} beat {loser}, and was behind it in another run")
    print(f"Of {len(ahead) // 2} pairs, {len(called)} were called different in at least one of ")
    print(f"{args.runs} runs, and {len(swapped)} of those changed places.")
    return int(bool(swapped))


if __name__ == "__main__":
    raise SystemExit(main())
