"""Each session installs odearena with pip, at the versions in constraints.txt."""

import itertools
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.2"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

CONSTRAINTS = Path("constraints.txt")
PLATFORMS = ("x86_64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin")
PYTHONS = ("3.11.5", "3.12")  # the pinned soupsieve refuses an earlier 3.11


def install(session: nox.Session, target: str, *flags: str) -> None:
    session.install(*flags, "--constraint", str(CONSTRAINTS), "--editable", target)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the comparison. Arguments after -- go to `odearena run`."""
    # The default and the quick profile need no extra, and no one should wait for them to install.
    install(session, "." if session.posargs in ([], ["--profile", "quick"]) else ".[all,dask]")
    session.chdir(session.invoked_from)
    session.run("odearena", "run", *session.posargs)


@nox.session
def results(session: nox.Session) -> None:
    """Make results/ again, and the manual's figures and pictures. It takes several hours."""
    if not shutil.which("chromium"):
        session.error("it needs chromium, for the picture of the history's page")
    install(session, ".[all]")
    session.run("python", "scripts/publish.py", *session.posargs)
    for script in ("excerpts", "pictures", "tutorials"):
        session.run("python", f"scripts/{script}.py")


@nox.session
def regress(session: nox.Session) -> None:
    """Run the regression gate. Arguments after -- go to `odearena regress`."""
    beyond_core = {"-b", "--backend", "full"} & set("=".join(session.posargs).split("="))
    install(session, ".[all]" if beyond_core else ".")
    session.chdir(session.invoked_from)
    session.run("odearena", "regress", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    install(session, ".[test]", "--no-compile")  # most of the libraries' modules are never imported
    run_tests(session)


@nox.session
def portable(session: nox.Session) -> None:
    """Run the tests that need no shell, signal or optional solver, as on Windows and macOS."""
    install(session, ".[modelica]")
    session.install("--constraint", str(CONSTRAINTS), "hypothesis", "playwright")
    readers = ("table", "layouts", "clocks", "dosing", "problem_file", "modelica")
    files = [f"tests/readers/test_{name}.py" for name in readers]
    files += ["tests/model/test_expression.py", "tests/base/test_platforms.py"]
    files += ["tests/gate/test_compare.py"]
    session.run("pytest", *files, *session.posargs)


@nox.session(python="3.12")
def newest(session: nox.Session) -> None:
    """Run the tests on Python 3.12, with the newest release of JAX and of all the rest."""
    session.install("--upgrade", "--upgrade-strategy=eager", "--editable", ".[test]")
    run_tests(session)


def run_tests(session: nox.Session) -> None:
    # No test is timed, so two can run at once, each on one thread.
    session.env.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    # They start hundreds of processes, and each would otherwise compile odearena's source again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run(
        "pytest",
        "-n2",
        "--dist=loadfile",
        "--no-loadscope-reorder",
        "-p",
        "no:benchmark",
        *session.posargs,
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy on the source. Arguments after -- go to mypy."""
    install(session, ".[lint]", "--no-compile")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "--num-workers=2", *session.posargs)


@nox.session
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint, those to paste too."""
    scratch = Path(session.create_tmp()).absolute()
    if not (actionlint := shutil.which("actionlint")):
        if not shutil.which("micromamba"):
            session.skip("it needs actionlint, or micromamba to install that")
        create = ["create", "--yes", "--quiet", "--prefix", str(scratch / "tools")]
        packages = ["--override-channels", "--channel", "conda-forge", "actionlint", "shellcheck"]
        session.run("micromamba", *create, *packages, external=True)
        actionlint = str(scratch / "tools" / "bin" / "actionlint")
    files = [*Path(".github/workflows").glob("*.yml"), *Path("examples/workflows").glob("*.yml")]
    shellcheck = shutil.which("shellcheck") or str(Path(actionlint).with_name("shellcheck"))
    session.run(actionlint, "-shellcheck", shellcheck, *files, external=True)


@nox.session
def resolve(session: nox.Session) -> None:
    """Check that the extras resolve from wheels on Linux, Windows and macOS, in a dry run."""
    session.install("uv>=0.14")
    session.env["MACOSX_DEPLOYMENT_TARGET"] = "14.0"  # the oldest that PyTorch has a wheel for
    # If all extras resolve together, so does each of them alone.
    command = ["uv", "pip", "compile", "--quiet", "pyproject.toml", "--all-extras"]
    # petab is published only as source, but it is pure Python and needs no compiler.
    command += ["--only-binary=:all:", "--no-binary=petab"]
    for platform, python in itertools.product(PLATFORMS, PYTHONS):
        target = [f"--python-platform={platform}", f"--python-version={python}"]
        session.run(*command, *target, silent=True)
        session.run(*command, *target, f"--constraint={CONSTRAINTS}", silent=True)


@nox.session
def overhead(session: nox.Session) -> None:
    """Time each backend beside the same call written by hand."""
    install(session, ".[all]")
    session.run("python", "scripts/overhead.py", *session.posargs)


@nox.session(reuse_venv=False)
def pin(session: nox.Session) -> None:
    """Write constraints.txt again. Arguments after -- hold packages back, as jax==0.10.2 would."""
    torch = next(line for line in CONSTRAINTS.read_text().splitlines() if "torch==" in line)
    session.install("--editable", ".[test,lint]", *(session.posargs or [torch]))
    frozen = session.run("pip", "freeze", "--exclude-editable", silent=True, stderr=None)
    # Without its local part, torch==2.13.0+cpu admits the CUDA build of that release too.
    pins = [line.partition("+")[0] for line in str(frozen).splitlines()]
    CONSTRAINTS.write_text("\n".join(["# Written by `nox -s pin`.", *pins, ""]))
