"""The grid with which a report on many problems opens, and the answers that it leads to."""

import pytest
from markdown_it import MarkdownIt
from planted_runs import planted, row
from support import ROOT

import odearena
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.formats.html import as_html
from odearena.report.formats.markdown import as_markdown
from odearena.report.formats.terminal import print_overviews
from odearena.runner.plan import _describe_problem

NASTY = "<b>a|b</b> `c` $x_"
FACTS = {
    "snare": {"trap": True, "stiff": True},
    "reactions": {"stiff": True, "description": "Fast and slow reactions."},
    NASTY: {"description": NASTY},
    "pump": {"has_switches": True},
}
FIELD = [
    row("baseline", 1e-6),
    row("quick-one", 1e-3),
    row("quick-two", 2e-3),
    row("jit-one", 5e-4, cold=250.0),  # the fastest when warm, but 300 s in all
    row("jit-two", 1e-5, error=0.5, status="inaccurate"),
    row("rough-one", status="dropped", rough_s=0.04),
    row("unsuited-one", status="dropped"),
    row("liar-one", 1e-5, error=0.5, status="inaccurate"),
    row("slow-one", status="timeout"),
    row("broken-one", status="failed"),
]


def document_of(folder, facts=FACTS, field=FIELD):
    rows = [each | {"problem": problem} for problem in facts for each in field]
    run = planted(folder / "run", *rows, problem=next(iter(facts)), problems=facts)
    return composed(gathered([run]))


def kinds_in(document):
    kinds = document.grid.kinds
    return {kind: [each.answer.problem for each in rows] for kind, rows in kinds.items()}


def test_problems_are_grouped_by_kind_and_traps_come_last(tmp_path):
    document = document_of(tmp_path)
    assert list(kinds_in(document).items()) == [
        ("Small, not stiff", [NASTY]),
        ("Inputs that step, or events", ["pump"]),
        ("Stiff models", ["reactions"]),
        ("Traps for solvers", ["snare"]),
    ]
    assert document.answers[-1].problem == document.sections[-1].title == "snare"


@pytest.mark.parametrize(
    ("sizes", "facts", "kind"),
    [
        ({"states": 500}, {}, "Many states"),
        ({"states": 500}, {"stiff": True}, "Stiff, with many states"),
        ({"parameters": 500}, {}, "Many parameters"),
        ({"parameters": 500, "experiments": 64}, {}, "Many experiments"),
        ({}, {"readings": 1}, "Traps for solvers"),
        ({}, {"readings": 1, "trap": False}, "Small, not stiff"),
    ],
)
def test_a_kind_follows_from_the_stored_facts(tmp_path, sizes, facts, kind):
    document = document_of(tmp_path, dict.fromkeys("abcd", facts), [row("quick", **sizes)])
    assert list(kinds_in(document)) == [kind]


def test_a_run_stores_the_facts_that_kinds_need():
    trap = _describe_problem(odearena.load(ROOT / "problems" / "equilibrium.toml"))
    stepped = _describe_problem(odearena.load(ROOT / "problems" / "pvtol.toml"))
    assert (trap["trap"], trap["has_switches"]) == (True, False)
    assert (stepped["trap"], stepped["has_switches"]) == (False, True)
    assert trap["digest"].startswith("6a71ce179e995569")


def test_a_cell_is_the_slowdown_of_the_answer_or_a_word(tmp_path):
    grid = document_of(tmp_path).grid
    (line,) = grid.kinds["Stiff models"]
    assert {library: cell.marked for library, cell in line.cells.items()} == {
        "quick": "best",
        "jit": "3.0× †",
        "rough": "≈40×",
        "unsuited": "not timed",
        "liar": "wrong",
        "slow": "too slow",
        "broken": "failed",
    }
    assert grid.libraries[:3] == ["quick", "jit", "rough"]
    assert line.cells["quick"].backend == line.answer.choice == "quick-one"
    ratios = {each["backend"]: each.get("ratio") for each in line.answer.table.rows}
    assert ratios["jit-one"].startswith("3.0 ")


def test_three_problems_get_no_grid(tmp_path):
    document = document_of(tmp_path, {name: {} for name in "abc"})
    assert document.grid is None
    assert document.overview is None


def test_problems_without_a_recommendation_have_no_winner(tmp_path):
    document = document_of(tmp_path, field=[row("baseline"), row("broken", status="failed")])
    rows = [each for own in document.grid.kinds.values() for each in own]
    assert {cell.text for each in rows for cell in each.cells.values()} == {"failed"}
    assert document.overview.rows[1]["use"] == "none"


def test_the_overview_fits_a_terminal(tmp_path, capsys):
    print_overviews(document_of(tmp_path))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    words = next(line for line in lines if "reactions" in line).split()
    assert words[:2] == ["reactions", "quick-one"]
    assert words[-2:] == ["jit", "3.0×"]


@pytest.mark.parametrize("width", [390, 1400])
def test_a_reader_gets_from_the_kind_to_the_answer(tmp_path, visit, width):
    (file := tmp_path / "report.html").write_text(as_html(document_of(tmp_path)))
    page = visit(file, width)
    assert page.eval_on_selector_all(
        ".scroll", "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)"
    )
    assert page.locator("#grid").inner_text().count(NASTY) == 2
    stiff = page.locator("#grid tbody", has_text="Stiff models")
    assert "Fast and slow reactions." in stiff.inner_text()
    assert stiff.locator("td:visible").count() == 7
    stiff.get_by_role("link").click()
    answer = page.locator("article:target")
    assert answer.locator("h2").inner_text() == "reactions"
    assert "Use quick-one" in answer.inner_text()
    assert answer.locator(".chosen .name").inner_text() == "quick-one"
    assert "Fastest warm" not in answer.inner_text()
    answer.locator("summary").click()
    assert "Fastest warm" in answer.inner_text()


def test_markdown_has_the_order_of_the_page(tmp_path):
    text = as_markdown(document_of(tmp_path))
    parts = ["**Stiff models**", "(#answer-2)", 'id="answer-2"', "## reactions", "## snare"]
    places = [text.index(part) for part in [*parts, "# All measurements"]]
    assert places == sorted(places)
    assert "<b>" not in MarkdownIt("commonmark").enable("table").render(text)
