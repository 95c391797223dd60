"""`odearena compare`: two stored runs."""

import argparse

from odearena.cli.gate import conclude
from odearena.compare.judge import Judge
from odearena.results.opening import load_whole


def command(args: argparse.Namespace) -> int:
    return conclude(
        args, lambda rules: Judge(load_whole(args.base), load_whole(args.head), rules).judgement()
    )
