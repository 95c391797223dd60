"""The answer at the top of a report, from rows for which it can be worked out by hand."""

import pytest
from planted_runs import planted, row

from odearena.catalog.backends import builtin_backends
from odearena.report.answer import overview
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.styles import styles_for


def verdicts(answer):
    return {verdict.label: verdict for verdict in answer.verdicts}


def named(verdict):
    return [pick.backend for pick in verdict.picks if pick.role != "then"]


@pytest.fixture
def answer(tmp_path):
    def of(*rows):
        (found,) = composed(gathered([planted(tmp_path / "run", *rows)])).answers
        return verdicts(found)

    return of


def test_each_question_gets_its_own_winner(answer):
    found = answer(
        row("j-compiled", warm=1e-4, cold=3.0),
        row("j-wrong", warm=1e-6, error=0.5, status="inaccurate", reason="off"),
        row("t-eager", warm=0.5),
        row("plain", warm=0.0101, cold=0.03),
        row("sloppy", warm=1e-5, error=5e-3),
        row("broken", status="failed", reason="it broke"),
    )
    assert {label: named(verdict) for label, verdict in found.items()} == {
        "Fastest gradient": ["j-compiled"],
        "One fit, from cold": ["plain"],
        "Many fits, each": ["j-compiled"],
        "Compiling pays": [],
        "Within PyTorch": ["t-eager"],
        "Outside JAX and PyTorch": ["plain"],
        "Silently wrong": ["j-wrong"],
        "No answer": ["broken"],
    }
    # 3 + (n − 1) 0.0001 = 0.03 + (n − 1) 0.0101 at n = 298, which is given to two digits.
    assert "j-compiled overtakes plain after 300 gradient calls" in found["Compiling pays"].text
    assert "525 ms" in found["One fit, from cold"].text  # 0.03 + 49 × 0.0101
    assert found["Silently wrong"].text == "j-wrong (gradient off by 5e-01)."


@pytest.mark.parametrize(
    ("rows", "sets", "advice"),
    [
        (
            [row("a", 1e-3, 3.0), row("b", 3.1e-3, 5.0), row("c", 1e-2)],
            3,
            "Use a: its gradient is 3.1× (2.9–3.3) as fast as b's, the next best. "
            "For a single fit use c, which is done soonest from cold.",
        ),
        (
            [row("a", 1e-3, 9.0), row("b", 2e-3, 1.0), row("w", 1e-5, status="inaccurate")],
            3,
            "Use a: its gradient is 2.0× (1.9–2.1) as fast as b's, the next best. For a single fit "
            "use b, which is done soonest from cold. w can be silently wrong here.",
        ),
        (
            [row("a", 1.0), row("b", 1.01), row("c", 4.0)],
            3,
            "Use a or b: their gradients are equal within 10% in time, and a's is 4.0× (3.8–4.2) "
            "as fast as c's, the next best. For a single fit, a and b are not resolved.",
        ),
        (
            [row("a", 1.0), row("b", 1.2, 200.0)],
            1,
            "Use a or b: which has the faster gradient is not resolved. That of b takes 1.20× "
            "(1.06–1.36) as long as a's, and about 3 sets would resolve it (--repeats 3). "
            "For a single fit use a, which is done soonest from cold.",
        ),
        (
            [row("a", 1.0), row("b", 3.0)],
            3,
            "Use a: its gradient is 3.0× (2.8–3.2) as fast as b's, the next best. "
            "It is also the fastest for a single fit, compiling included.",
        ),
        (
            [row("a", 1.0), row("sloppy", 0.1, error=5e-3)],
            3,
            "Use a: no other library's gradient is accurate enough. "
            "sloppy is left out as less accurate.",
        ),
        (
            [row("a", status="inaccurate", loose=True, needed_tol=1e-10)],
            1,
            "No backend gave a right gradient, since the tolerance is too loose for this problem. "
            "It needs 1e-10 or tighter.",
        ),
    ],
)
def test_the_answer_opens_with_sentences_to_read_aloud(tmp_path, rows, sets, advice):
    (found,) = composed(gathered([planted(tmp_path, *rows, sets=sets)])).answers
    assert found.advice == advice


def test_a_camp_with_only_a_sloppy_backend_has_no_winner(answer):
    found = answer(row("j-sloppy", warm=1e-5, error=5e-3), row("plain"))
    assert found["Within JAX"].text == "None was accurate enough."
    assert not {"Within PyTorch", "Outside JAX and PyTorch", "Silently wrong"} & found.keys()


def test_a_tie_is_called_a_tie(answer):
    found = answer(row("a", warm=1.3), row("b", warm=1.0), row("c", warm=9.0))
    assert named(found["Fastest gradient"]) == ["b", "a"]
    assert (
        "; not resolved from a (1.30 s, 1.30× (0.54–3.12) as long" in found["Fastest gradient"].text
    )


def test_warm_times_that_are_tied_give_no_point_at_which_compiling_pays(answer):
    found = answer(row("j", warm=1.0e-3, cold=9.0), row("plain", warm=1.1e-3))
    assert found["Compiling pays"].text.startswith("j may never overtake plain")


def test_the_answer_says_who_never_finished_or_was_not_fitted(answer):
    failed = row("t", status="failed", reason="it broke")
    found = answer(row("j"), row("j", measure="fit"), row("plain"), failed)
    assert found["No answer"].text == "t (failed)."
    assert "1 of the 3 backends" in found["Many fits, each"].text


def test_a_sweep_is_answered_at_equal_error(answer):
    found = answer(
        row("loose", warm=1e-4, error=1e-4),
        row("loose", warm=1e-1, error=5e-7, tol=1e-9),
        row("tight", warm=1e-2, error=5e-7),
        row("stuck", warm=1e-5, error=1e-5),
    )
    assert named(found["Fastest gradient"]) == ["tight"]


def test_measured_fits_decide_and_a_wrong_gradient_bars_one(answer):
    found = answer(
        row("j", warm=1e-4, cold=2.0),
        row("j", warm=0.01, cold=0.5, measure="fit"),
        row("plain", warm=0.01),
        row("plain", warm=0.3, measure="fit"),
        row("lucky", error=0.5, status="inaccurate"),
        row("lucky", warm=1e-4, measure="fit"),
    )
    assert named(found["One fit, from cold"]) == ["plain"]  # j's cold start is its gradient's 2 s
    assert named(found["Many fits, each"]) == ["j"]


def test_the_fastest_right_candidate_is_the_baseline_and_a_library_stands_beside_it(tmp_path):
    rows = [row(f"baseline-{k}", warm=warm) for k, warm in enumerate([2e-5, 1e-5, 1.5e-5])]
    rows += [row("baseline-wrong", warm=1e-6, error=0.5, status="inaccurate")]
    rows += [row("j", warm=1e-3), row("t", warm=1.0)]
    document = composed(gathered([planted(tmp_path / "run", *rows)]))
    fastest = document.answers[0].verdicts[0]
    assert named(fastest) == ["baseline-1", "j"]
    assert "the baseline); of the other libraries, j (" in fastest.text
    multiples = [each["× baseline"] for each in document.sections[0].tables[0].rows]
    assert [each.partition(" ")[0] for each in multiples] == [
        "1",
        "1.50",
        "2.0",
        "100",
        "100,000",
        "",
    ]
    (line,) = (line for line in document.legend if "baseline" in line)
    assert "of baseline-0, baseline-1 and baseline-2." in line
    table = overview(document.answers)
    assert table.rows[0]["fastest"] == "j"
    assert table.title.endswith("leaving out the baseline")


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
    winners = [(a.problem, *named(a.verdicts[0])) for a in document.answers]
    assert winners == [("line", "j"), ("line", "j"), ("line (version 2)", "j")]
    assert document.answers[1].setup == "on Card with Z80 (1 core)"
    assert [len(table.rows) for table in document.sections[0].tables] == [2, 2]
    assert "100 ms" in document.answers[0].verdicts[0].text
    assert len(document.notes) == 2


def test_a_backend_has_its_own_style_in_any_company():
    names = [*builtin_backends(), *(f"mine-{k}" for k in range(20))]
    styles = styles_for(names)
    assert len(set(styles.values())) == len(names)
    assert all(styles_for([name])[name] == styles[name] for name in builtin_backends())
