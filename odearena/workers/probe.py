"""Asks a framework for its GPU, in a process of its own so that ours never imports it."""

import json
import sys
from functools import cache
from typing import Any, NamedTuple, cast

from odearena.errors import UnavailableError, one_line
from odearena.frameworks import runtime
from odearena.model.codegen import Framework
from odearena.workers.child import Child


class Gpu(NamedTuple):
    present: bool
    text: str  # its name, or why there is none


@cache
def find_gpu(framework: Framework) -> Gpu:
    variables = runtime.environment(framework, "gpu", stock=True)
    with Child(__name__, framework, variables, None) as child:
        try:
            answer = child.next_event(60)
        except TimeoutError:
            answer = None
        return Gpu(**answer) if answer else Gpu(False, f"asked for a GPU, it {child.ending()}")


def _look(framework: Framework) -> dict[str, Any]:
    try:
        return Gpu(True, runtime.wake(framework, "gpu"))._asdict()
    except UnavailableError as error:
        return Gpu(False, str(error))._asdict()
    except Exception as error:
        return Gpu(False, one_line(error))._asdict()


if __name__ == "__main__":
    print(json.dumps(_look(cast("Framework", sys.argv[1]))))
