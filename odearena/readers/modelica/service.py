"""What runs in the compiler's worker. It imports little, so that the worker starts quickly."""

import os
from pathlib import Path

from odearena.base.files import writing
from odearena.execution.connection import Connection


def serve(connection: Connection) -> None:
    """Answers each function that it is sent with that function's result."""
    import rumoca  # noqa: F401  # before the clock starts

    connection.send(None)
    while True:
        connection.send(connection.receive()())


def compile_to(target: Path, source: str, place: Path, name: str | None, roots: list[str]) -> str:
    """Writes the flat model as JSON, or else gives the cause."""
    import rumoca

    try:
        model = rumoca.Session(roots).loads(source, model=name, filename=str(place))
        flat = model.to_json("flat", pretty=False)
    except (rumoca.RumocaError, RuntimeError, ValueError, OSError) as error:
        cause = str(error).strip().partition("\n")[0].replace(f"{place.parent}{os.sep}", "")
        return cause or type(error).__name__
    except BaseException as error:  # a panic of its Rust code is no Exception
        if type(error).__name__ != "PanicException":
            raise
        return f"Rumoca failed in itself ({error}); write this in another way"
    with writing(target):
        target.write_text(flat, encoding="utf-8")
    return ""


def syntax_errors(source: str, filename: str) -> list[str]:
    import rumoca

    return [each.message for each in rumoca.validate_source(source, filename=filename)]
