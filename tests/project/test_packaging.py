"""The wheel, used away from the checkout and without torch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from support import ROOT, rows_of


def test_the_wheel_adds_one_name_and_runs_without_torch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "results"),
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"odearena"}
        wheel.extractall(site)

    # A bare environment that sees the wheel and this one's libraries, all but torch and odearena.
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "torch" not in entry.name and "odearena" not in entry.name:
            (site / entry.name).symlink_to(entry)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    command = [tmp_path / "env" / "bin" / "python", "-m", "odearena", "run", "neural-ode"]
    command += ["--measure", "gradient", "--device", "cpu", "--out", "out"]
    command += ["-b", "jax-odeint", "-b", "scipy-fd", "-b", "torchdiffeq-adjoint"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)

    rows = rows_of(tmp_path / "out")
    assert rows["status"].tolist() == ["ok", "ok", "unavailable"]
    assert "torch is not installed" in rows["reason"].iloc[-1]
