"""PEtab's conformance suite and published problems, which the repository cannot hold."""

import json
import os
from pathlib import Path

import pytest
import yaml
from support import ROOT, command

FOLDER = Path(os.environ.get("ODEARENA_PETAB", ROOT.parent / "shared" / "cases" / "petab"))
SUITE = sorted(FOLDER.glob("suite/v*/*/_????.yaml"))
STATE_TRIGGERED = ("v2/0016", "v2/0023")
QUICK = ("Boehm_JProteomeRes2014", "Crauste_CellSystems2017")
OTHERS = (
    *("Bachmann_MSB2011", "Elowitz_Nature2000", "Fiedler_BMCSystBiol2016", "Fujita_SciSignal2010"),
    *("Lucarelli_CellSystems2018", "Weber_BMC2015", "Zheng_PNAS2012"),
)
pytestmark = pytest.mark.skipif(not SUITE, reason="set ODEARENA_PETAB to a folder with the cases")


def label(path):
    return "/".join(path.parent.parts[-2:])


def published(name):
    return FOLDER / "collection" / name / f"{name}.yaml"


@pytest.mark.parametrize("path", SUITE, ids=label)
def test_the_conformance_suite(path):
    done = command("check", path, "--json")
    if label(path) in STATE_TRIGGERED:
        assert done.returncode == 2
        assert "event _E0: state-triggered" in done.stderr
        return
    found = json.loads(done.stdout)
    right = yaml.safe_load(path.with_name(f"{path.stem}_solution.yaml").read_text())
    for name in ("llh", "chi2"):
        assert found[name] == pytest.approx(right[name], abs=right[f"tol_{name}"])
    posterior = right.get("unnorm_log_posterior") or right["llh"]
    assert -found["loss"] == pytest.approx(posterior, abs=right["tol_llh"])


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_the_published_likelihoods(name):
    right = json.loads((FOLDER / "collection" / "expected.json").read_text())[name]["llh"]
    found = json.loads(command("check", published(name), "--json").stdout)
    assert found["llh"] == pytest.approx(right, abs=2e-3)


@pytest.mark.slow
def test_starts_near_the_nominal_values_reach_the_published_optimum():
    found = json.loads(command("fit", published(QUICK[0]), "--starts", 10, "--json").stdout)
    assert found["status"] == "ok"
    assert min(filter(None, found["start_losses"][1:])) <= 138.23  # the first is the optimum itself
