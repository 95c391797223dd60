"""Gives a side the odearena that it is measured with."""

import compileall
import shutil
from pathlib import Path

from odearena.base.requirements import builtin_folder, project
from odearena.gate.protocol import PROTOCOL, refusal
from odearena.gate.pythons import inspect_python

_BUILT_INS = ("backends", "problems", "benches")


def provide_odearena(side: str, python: Path, clone: Path | None, target: Path) -> None:
    """Puts an odearena into `target`, unless the side's Python has the one that it should use.

    In odearena's own repository, a side uses the one in its clone. Elsewhere it uses the one that
    its Python has, or else a copy of this one. It raises InputError, which names the `side`, if
    that odearena is too old to be a side at all.
    """
    if clone and (clone / "odearena" / "cli" / "main.py").exists():
        _require_side_module(side, clone / "odearena")
        _install(clone / "odearena", {name: clone / name for name in _BUILT_INS}, target)
    elif places := inspect_python(python).places.get("odearena"):
        _require_side_module(side, Path(places[0]))
    else:
        built_ins = {name: builtin_folder(name) for name in _BUILT_INS}
        _install(Path(__file__).parents[1], built_ins, target)


def _require_side_module(side: str, package: Path) -> None:
    if not (package / "cli" / "side.py").exists():
        raise refusal(side, None, PROTOCOL)


def _install(package: Path, built_ins: dict[str, Path], target: Path) -> None:
    """Lays the package and its built-ins out in `target` as the wheel has them."""
    copy = target / "odearena"
    shutil.copytree(package, copy)
    for name, folder in built_ins.items():
        shutil.rmtree(copy / name, ignore_errors=True)
        shutil.copytree(folder, copy / name)
    compileall.compile_dir(copy, quiet=2)
    version = project().version
    metadata = target / f"odearena-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: odearena\nVersion: {version}\n"
    )
