"""Running a script in its worker. These scripts use SciPy, whose workers start soonest."""

import json
import textwrap

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from support import CASES, command

import odearena
from odearena.base.errors import InputError
from odearena.calls.capture import call_in_script, words_of

SOLVE = """
from scipy.integrate import solve_ivp
solve_ivp(lambda t, y: -y, (0, 1), [1.0])
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(text, name="my script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    return written


def test_a_script_has_its_arguments_its_modules_a_seed_and_no_window(write):
    write("import numpy as np\nK = np.random.rand()\ndef rate(t, y): return -K * y", "src/model.py")
    write(
        """
        import os, sys
        import matplotlib
        matplotlib.use("TkAgg")
        import matplotlib.pyplot as plt
        from scipy.integrate import solve_ivp
        import model

        if __name__ == "__main__":
            os.environ["OMP_WAIT_POLICY"] = "passive"
            plt.show()
            assert matplotlib.get_backend() == "Agg"
            for start in sys.argv[1:]:
                solve_ivp(model.rate, (0, 1), [float(start)], t_eval=[1], rtol=1e-8, atol=1e-8)
        """,
        "src/run.py",
    )
    script = odearena.capture("python src/run.py 5 '2'", call=2)
    rate = np.random.RandomState(0).rand()
    assert script.right.states.value.item() == pytest.approx(2 * np.exp(-rate))
    assert script.call.place == "line 14 of run.py"
    assert script.call.variables == {"OMP_WAIT_POLICY": "passive"}
    assert script.call.imported["model"]["path"].endswith("model.py")


def test_what_a_script_overwrites_or_removes_is_put_back(write, tmp_path, capsys):
    for name in ("log.txt", "old/weights", "moved", "history"):
        write("from a long training", name)
    script = write(
        """
        import os, shutil
        open("log.txt", "w").write("step 0")
        shutil.rmtree("old")
        open("download", "w").write("data")
        open("new", "w").write("step 0")
        os.replace("new", "moved")
        open("history", "a").write("!")
        os.link("download", "probe")
        os.remove("probe")
        """
        + textwrap.indent(SOLVE, " " * 8)
    )
    call_in_script(script, 1, 60)
    for name in ("log.txt", "old/weights", "moved"):
        assert (tmp_path / name).read_text() == "from a long training"
    assert (tmp_path / "history").read_text() == "from a long training!"
    assert (tmp_path / "download").read_text() == "data"
    assert not (tmp_path / "probe").exists()
    assert "has put back what was there" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "number", "message"),
    [
        ("print(1)", 1, "it ended without calling diffrax, JAX's odeint, torchdiffeq"),
        ("x = 1\nx / 0", 1, "it fails on line 2 of my script.py: ZeroDivisionError"),
        (SOLVE, 3, "--call is 3, but its last solve is call 1"),
        # The solve may only have made the data for the training that it does not reach.
        (f"{SOLVE}import no_such_module # torch, backward", 1, "fails on line 4 .*no_such_module"),
        pytest.param("def f(:", 1, "line 1 of my script.py: SyntaxError", marks=pytest.mark.slow),
        pytest.param(
            "import argparse\nargparse.ArgumentParser().error('--data is needed')",
            1,
            "it exits with status 2: .*--data is needed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_script_without_a_workload_gets_one_message(write, text, number, message):
    with pytest.raises(InputError, match=f"^my script.py: .*{message}"):
        call_in_script(write(text), number, 60)


def test_a_script_that_never_calls_a_solver_is_stopped(write):
    with pytest.raises(InputError, match=r"stopped after 0.5 s, before it had called.*-timeout"):
        call_in_script(write("import time\ntime.sleep(1e4)"), 1, 0.5)


def test_a_simulation_that_fails_in_its_plots_is_still_measured(write):
    call = call_in_script(write(f"{SOLVE}input()"), 1, 60)
    assert call.notes[0].startswith("After this call, it fails on line 4")


def test_a_function_is_captured_with_the_names_that_it_has_bound():
    def simulate():
        solve_ivp(lambda t, y: -2 * y, (0, 1), [1.0], t_eval=[1])

    script = odearena.capture(simulate)
    assert script.name == "simulate"
    assert script.right.states.value.item() == pytest.approx(np.exp(-2))


def test_the_words_of_a_command():
    assert words_of("python3 -m pkg.train --lr '1 2'") == ["-m", "pkg.train", "--lr", "1 2"]
    for text, message in (("", "name a script"), ("a.py 'b", "No closing quotation")):
        with pytest.raises(InputError, match=message):
            words_of(text)
    with pytest.raises(InputError, match=r"absent\.py: there is no such script"):
        call_in_script("absent.py --fast", 1, 60)


EXPECTED = json.loads((CASES / "scripts" / "expected.json").read_text())


@pytest.mark.parametrize(
    "name",
    [
        name if name == "scipy_crane.py" else pytest.param(name, marks=pytest.mark.slow)
        for name in EXPECTED
    ],
)
def test_check_gives_the_gradient_that_the_script_prints_at_a_tight_tolerance(name, tmp_path):
    done = command("check", "--script", CASES / "scripts" / name, "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    size = np.linalg.norm([*result["gradient"].values()])
    assert size == pytest.approx(EXPECTED[name].get("gradient_norm", 0), rel=1e-3)
    assert bool(result["kept_out"]) == (name == "torch_images.py")


def test_folders_that_a_script_rotates_are_put_back(write, tmp_path):
    write("the latest", "out/result")
    write("the one before", "old/result")
    rotation = """
import os, shutil
shutil.rmtree("old")
os.rename("out", "old")
os.mkdir("out")
open("out/result", "w").write("step 0")
"""
    call_in_script(write(rotation + SOLVE), 1, 60)
    assert (tmp_path / "out" / "result").read_text() == "the latest"
    assert (tmp_path / "old" / "result").read_text() == "the one before"


@pytest.mark.parametrize("folder", ["lib", pytest.param("site-packages", marks=pytest.mark.slow)])
def test_the_state_of_a_module_from_elsewhere_is_kept_or_missed_aloud(write, monkeypatch, folder):
    write("SETTINGS = {'k': 1}\ndef rate(t, y): return -SETTINGS['k'] * y", f"{folder}/model.py")
    text = f"""
        import os, sys
        from scipy.integrate import solve_ivp
        sys.path.append(os.path.abspath("../{folder}"))
        import model
        model.SETTINGS["k"] = 2
        solve_ivp(model.rate, (0, 1), [1.0], t_eval=[1], rtol=1e-6)
        """
    write(text, "runs/first.py")
    monkeypatch.chdir("runs")
    script = odearena.capture("first.py")
    if folder == "lib":
        assert script.right.states.value.item() == pytest.approx(np.exp(-2))
    else:
        assert script.right is None
        assert "global state of an installed package" in script.failure
