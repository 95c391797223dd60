"""Calls one of our functions in a fresh process, so that no framework is set up in this one."""

import json
import math
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from odearena.errors import InputError
from odearena.runner.process import Child, event_stream, kill_group, private_input

_Item = TypeVar("_Item")


class CrashError(RuntimeError):
    """The process ended, or stayed silent, before its work was done."""


def isolated(
    generator: Callable[..., Iterator[_Item]], *args: Any, timeout: float = math.inf
) -> Iterator[_Item]:
    """What the generator yields, each within the timeout."""
    with tempfile.TemporaryDirectory(prefix="odearena-") as scratch:
        call, log = Path(scratch, "call"), Path(scratch, "log")
        call.write_bytes(pickle.dumps((generator, args)))
        with log.open("wb") as stream, Child(__name__, str(call), {}, stream) as child:
            while True:
                try:
                    event = child.next_event(timeout)
                except TimeoutError:
                    raise CrashError(f"it was stopped after {timeout:g} s") from None
                if event is None:
                    said = log.read_text(errors="replace").strip().splitlines()[-1:]
                    raise CrashError(": ".join([f"its process {child.ending()}", *said]))
                if "refused" in event:
                    raise InputError(event["refused"])
                if "item" not in event:
                    return
                yield pickle.loads(Path(event["item"]).read_bytes())


def _serve(call: Path) -> None:
    events, lifeline = event_stream(), private_input()

    def end_with_the_caller() -> None:
        lifeline.read()
        kill_group(os.getpid())

    def send(**event: str) -> None:
        print(json.dumps(event), file=events, flush=True)

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    generator, args = pickle.loads(call.read_bytes())
    try:
        for number, item in enumerate(generator(*args)):
            (file := call.with_name(str(number))).write_bytes(pickle.dumps(item))
            send(item=str(file))
    except InputError as error:
        send(refused=str(error))
    send()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
