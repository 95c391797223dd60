"""The answer at the top of a report, from rows for which it can be worked out by hand."""

import shlex

import pytest
from planted_runs import planted, row

from odearena.catalog.backends import builtin_backends
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.styles import styles_for


def verdicts(answer):
    return {verdict.label: verdict for verdict in answer.verdicts}


def named(verdict):
    return [pick.backend for pick in verdict.picks if pick.role != "then"]


@pytest.fixture
def answer(tmp_path):
    def of(*rows, sets=0, calls=None):
        run = planted(tmp_path / str(len([*tmp_path.iterdir()])), *rows, sets=sets)
        run.about["problems"]["line"]["source"] = "my model.toml"
        (found,) = composed(gathered([run], calls=calls)).answers
        return found

    return of


def exported(answer):
    """The backend and the tolerance in the command to take away."""
    words = shlex.split(verdicts(answer)["Code to take away"].text)
    assert words[:3] == ["odearena", "export", "my model.toml"]
    return words[words.index("-b") + 1], float(words[words.index("--tol") + 1])


def test_each_backend_is_accounted_for(answer):
    found = answer(
        row("j-compiled", warm=1e-4, cold=3.0),
        row("j-wrong", warm=1e-6, error=0.5, status="inaccurate", reason="off"),
        row("t-eager", warm=0.5),
        row("plain", warm=0.0101, cold=0.03),
        row("sloppy", warm=1e-5, error=5e-3),
        row("broken", status="failed", reason="it broke"),
    )
    assert {label: named(verdict) for label, verdict in verdicts(found).items()} == {
        "Code to take away": [],
        "Silently wrong": ["j-wrong"],
        "No answer": ["broken"],
        "Fastest warm gradient": ["j-compiled"],
        "Within PyTorch": ["t-eager"],
        "Outside JAX and PyTorch": ["plain"],
    }
    assert verdicts(found)["Silently wrong"].text == "j-wrong (gradient off by 5e-01)."
    assert verdicts(found)["No answer"].text == "broken (failed)."


def test_a_backend_is_not_called_wrong_for_want_of_time_to_check_it(answer):
    reason = "the gradient is off by 5.0e-01; there was no time to try tol 1e-08"
    found = answer(row("a"), row("slow", warm=1e-6, error=0.5, status="inaccurate", reason=reason))
    assert found.choice == "a"
    assert "Avoid" not in found.advice
    (line,) = (each for each in found.verdicts if "slow" in named(each))
    assert line.label == "Too far off, with no time to try a tighter tolerance"


# Building takes 10 s, 1 s and no time. So the lead passes from "plain" to "middle" at
# 1 / (0.101 − 0.001) = 10 calls, and on to "compiled" at 9 / (0.001 − 0.0001) = 10,000.
THREE = [
    row("compiled", warm=1e-4, cold=10.0001, tuned=2e-6),
    row("middle", warm=1e-3, cold=1.001, tuned=5e-8),
    row("plain", warm=0.101, tuned=1e-4),
    row("baseline", warm=1e-6, tuned=1e-6),
]


@pytest.mark.parametrize(
    ("calls", "choice", "tol", "total", "turns"),
    [
        (None, "compiled", 2e-6, "20 s", ["For fewer than 10,000 gradients, middle"]),
        (
            1000,
            "middle",
            5e-8,
            "2.0 s",
            ["For fewer than 10 gradients, plain", "For more than 10,000 gradients, compiled"],
        ),
        (2, "plain", 1e-4, "202 ms", ["For more than 10 gradients, middle"]),
    ],
)
def test_the_sentence_the_table_and_the_code_agree(answer, calls, choice, tol, total, turns):
    found = answer(*THREE, sets=3, calls=calls)
    assert found.advice.startswith(f"Use {choice} at tol {tol:g}. It takes {total} for ")
    assert [part for part in turns if f"{part} is done sooner." in found.advice] == turns
    assert found.advice.count("is done sooner") == len(turns)
    first, *_, last = found.table.rows
    assert (found.choice, first["backend"], float(first["tol"])) == (choice, choice, tol)
    assert exported(found) == (choice, tol)
    assert last["backend"] == "baseline (baseline)"
    assert "baseline" not in found.advice


@pytest.mark.parametrize(
    ("rows", "sets", "ending"),
    [
        (
            [row("a", 1.0), row("b", 3.0)],
            3,
            "The next best, b, takes 3.0× (2.8–3.2) as long. The answer is the same for a single "
            "fit as for any larger work.",
        ),
        ([row("a", 1.0), row("b", 1.01), row("c", 4.0)], 3, "b is as fast, to within 10%."),
        (
            [row("a", 1.0), row("b", 1.2)],
            1,
            "as long, which is too close to call. `--repeats 3` should settle it.",
        ),
        (
            [row("a", 1.0), row("b", 1.3)],
            0,
            "b takes 1.30× (0.54–3.12) as long, which is too close to call. They were not timed "
            "together, so only a new run can settle it.",
        ),
        (
            [row("a", 1.0), row("sloppy", 0.1, error=5e-3)],
            3,
            "sloppy is faster at this tolerance, but much less accurate.",
        ),
        (
            [row("a", 1.0), row("w", 1e-5, status="inaccurate")],
            3,
            "Avoid w, which gives a wrong answer here without any warning.",
        ),
    ],
)
def test_the_answer_says_how_its_rivals_stand(answer, rows, sets, ending):
    advice = answer(*rows, sets=sets).advice
    assert advice.startswith("Use a at tol 1e-06. It takes 28 h for 100,000 gradients")
    assert advice.endswith(ending)


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (
            [row("a", status="inaccurate", loose=True, needed_tol=1e-10)],
            "No library gave a right gradient, because the tolerance is too loose here. Leave "
            "--tol out, or give it 1e-10 or less.",
        ),
        (
            [
                row("a", status="inaccurate", loose=True, error=4e-4, tuned=1e-9),
                row("b", status="inaccurate", loose=True, error=3e-5, tuned=1e-12),
                row("baseline", tuned=1e-6),
            ],
            "No library reaches an error of 1e-05. b comes nearest, with 3e-05. "
            "`--target-error 0.0001` compares them there.",
        ),
        (
            [row("baseline")],
            "No solver library was measured, and the baseline is never recommended in the place "
            "of one.",
        ),
    ],
)
def test_without_a_right_library_nothing_is_recommended(answer, rows, advice):
    found = answer(*rows)
    assert (found.advice, found.choice) == (advice, "")
    assert "Code to take away" not in verdicts(found)


@pytest.mark.parametrize("measure", ["gradient", "fit"])
def test_no_code_is_offered_at_a_tolerance_that_is_too_loose(answer, measure):
    loose = {"loose": True, "needed_tol": 1e-8}
    found = answer(
        row("a", **loose if measure == "gradient" else {}),
        row("a", measure="fit", **loose if measure == "fit" else {}),
    )
    assert exported(found) == ("a", 1e-8)
    assert found.advice.startswith("Use a at tol 1e-08.")
    assert "That time is at tol 1e-06, which has proved too loose" in found.advice


def test_a_library_whose_fit_fails_is_passed_over_for_one_whose_fit_is_right(answer):
    gradients = [row("quick", 1e-4), row("sure", 1e-2)]
    failed = row("quick", measure="fit", status="failed", reason="it broke")
    found = answer(*gradients, failed, row("sure", measure="fit"))
    assert found.choice == "sure"
    assert (
        "quick is faster, but went wrong in a fit or a training at that tolerance." in found.advice
    )
    loose = row("quick", measure="train", loose=True, needed_tol=1e-8)
    assert answer(*gradients, loose, row("sure", measure="train")).choice == "sure"
    assert answer(*gradients, failed, failed | {"backend": "sure"}).choice == "quick"


def test_a_framework_with_only_a_sloppy_backend_has_no_leader(answer):
    found = verdicts(answer(row("j-sloppy", warm=1e-5, error=5e-3), row("plain")))
    assert found["Within JAX"].text == "None was accurate enough."
    assert not {"Within PyTorch", "Outside JAX and PyTorch", "Silently wrong"} & found.keys()


def test_warm_times_that_are_tied_give_no_point_at_which_compiling_pays(answer):
    found = answer(row("j", warm=1.0e-3, cold=90.0), row("plain", warm=1.1e-3))
    assert found.choice == "plain"
    assert "For more than" not in found.advice


def test_a_sweep_is_answered_at_equal_error(answer):
    found = answer(
        row("loose", warm=1e-4, error=1e-4),
        row("loose", warm=1e-1, error=5e-6, tol=1e-9),
        row("tight", warm=1e-2, error=5e-6),
        row("stuck", warm=1e-5, error=2e-5),
    )
    assert [line["backend"] for line in found.table.rows] == ["tight", "loose"]


def test_a_wrong_gradient_bars_a_fit_that_ended_well(answer):
    found = answer(
        row("j", warm=1e-4, cold=2.0),
        row("j", warm=0.01, cold=0.5, measure="fit"),
        row("lucky", error=0.5, status="inaccurate"),
        row("lucky", warm=1e-4, measure="fit"),
    )
    assert named(verdicts(found)["Fastest warm fit"]) == ["j"]


def test_the_fastest_right_candidate_is_the_baseline(tmp_path):
    rows = [row(f"baseline-{k}", warm=warm) for k, warm in enumerate([2e-5, 1e-5, 1.5e-5])]
    rows += [row("baseline-wrong", warm=1e-6, error=0.5, status="inaccurate")]
    rows += [row("j", warm=1e-3), row("t", warm=1.0)]
    document = composed(gathered([planted(tmp_path / "run", *rows)]))
    shown = [line["backend"] for line in document.answers[0].table.rows]
    assert shown == ["j", "t", "baseline (baseline-1)"]
    multiples = [
        line["× baseline"].partition(" ")[0] for line in document.sections[0].tables[0].rows
    ]
    assert multiples == ["1", "1.50", "2.0", "100", "100,000", ""]
    (line,) = (line for line in document.legend if "baseline" in line)
    assert "of baseline-0, baseline-1 and baseline-2" in line


def test_hardware_and_changed_problems_are_never_ranked_together(tmp_path):
    gpu = {"device": "gpu", "host": "b", "hardware": "Z80 (1 core)"}
    runs = [
        planted(tmp_path / "1", row("j", warm=9.0), row("plain", warm=1.0)),
        planted(
            tmp_path / "2",
            row("j", warm=1e-3, device_name="Card", **gpu),
            row("t", status="timeout", reason="slow", **gpu),
        ),
        planted(tmp_path / "3", row("j", warm=1e-6, problem_digest="other")),
        planted(tmp_path / "4", row("j", warm=0.1), started="2100-01-01T00:00:00+00:00"),
    ]
    document = composed(gathered(runs))
    winners = [(answer.problem, answer.choice) for answer in document.answers]
    assert winners == [("line", "j"), ("line", "j"), ("line (version 2)", "j")]
    assert document.answers[1].setup == "on Card with Z80 (1 core)"
    assert [len(table.rows) for table in document.sections[0].tables] == [2, 2]
    assert document.answers[0].table.rows[0]["per gradient"] == "100 ms"
    assert len(document.notes) == 2


@pytest.mark.parametrize(("on_gpu", "choice"), [(0.9, "plain"), (0.1, "j")])
def test_a_machine_has_one_answer_whatever_its_devices(tmp_path, on_gpu, choice):
    machine = {"host": "a", "hardware": "Z80 (1 core)"}
    rows = [
        row("plain", warm=1.0, **machine),
        row("j", warm=on_gpu, device="gpu", device_name="Card", **machine),
    ]
    main, other = composed(gathered([planted(tmp_path, *rows)])).answers
    assert (main.choice, main.aside) == (choice, "")
    assert f"{other.choice} leads, with " in other.aside


def test_a_backend_has_its_own_style_in_any_company():
    names = [*builtin_backends(), *(f"mine-{k}" for k in range(20))]
    styles = styles_for(names)
    assert len(set(styles.values())) == len(names)
    assert all(styles_for([name])[name] == styles[name] for name in builtin_backends())
