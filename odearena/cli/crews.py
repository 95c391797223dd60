"""From the flags to the crew that does the work, and to the folder that takes it."""

import argparse
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from odearena.catalog import BackendRef
from odearena.cli.output import tell
from odearena.errors import InputError, StoppedError, WriteError
from odearena.results.folder import locked, new_folder
from odearena.workers.crew import Crew, ThisMachine


def chosen_crew(
    args: argparse.Namespace, backends: Iterable[BackendRef]
) -> AbstractContextManager[Crew]:
    share_hosts = getattr(args, "share_hosts", False)
    if args.scheduler is None and not args.workers:
        if share_hosts:
            raise InputError("--share-hosts: add --workers or --scheduler")
        return nullcontext(ThisMachine())
    if importlib.util.find_spec("distributed") is None:
        flag = "--workers" if args.workers else "--scheduler"
        raise InputError(f"{flag}: install odearena's dask extra first")
    from odearena.cluster import connect

    if not args.workers:
        return connect.existing(args.scheduler, args.wait, tell, share_hosts=share_hosts)
    if args.command == "run" and args.workers > 1 and not share_hosts:
        tell("note: timed cells take turns on one machine; --share-hosts lets them run at once")
    frameworks = {ref.load().framework for ref in backends} - {"numpy"}
    gpu = args.device != "cpu" and any(map(ThisMachine().has_gpu, frameworks))
    return connect.local(args.workers, tell, gpu=gpu, share_hosts=share_hosts)


def check_resuming(args: argparse.Namespace) -> None:
    if args.retry and not args.resume:
        raise InputError("--retry: add --resume")
    if args.resume and not getattr(args, "checkpoint", None):
        if not args.out:
            raise InputError("--resume: name the folder to go on in with --out")
        if args.overwrite:
            raise InputError("--resume: it keeps what --overwrite would remove; leave one out")


@contextmanager
def own_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Locked. If the work stops early, the message says how to go on."""
    folder = args.out or new_folder()
    with locked(folder):
        try:
            yield folder
        except (KeyboardInterrupt, StoppedError, WriteError) as error:
            if (folder / f"{args.command}.json").exists():
                error.add_note(how_to_resume(args, folder))
            raise


def how_to_resume(args: argparse.Namespace, folder: Path) -> str:
    flags = "--resume" + f" --out {folder}" * (not args.out)
    instead = " in place of --overwrite" * args.overwrite
    return f"what had finished is kept; to go on, add {flags}{instead}"
