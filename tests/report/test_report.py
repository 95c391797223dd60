"""`odearena report`: its files, its figures, and its page in a real browser."""

import csv
import io
import re
import shutil

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from planted_runs import planted, row
from support import ROOT

from odearena.cli.main import main
from odearena.report.figures import canvas
from odearena.report.formats.exports import latex_text

STORED = ROOT / "tests" / "stored" / "format-1"
NASTY = ["</script><script>document.title='run'</script>", "=1+1", "a|b", "$x_", "[red]"]
ALL = " ".join(NASTY[1:])


def report(*words):
    assert main(["report", *map(str, words)]) == 0


def faults_of(figure):
    """Text beyond the edge or over other text, and a legend over a plot."""
    figure.draw_without_rendering()
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = (tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high)
            texts += [tick.label1 for tick in ticks]
    boxes = [
        (t.get_text(), t.get_window_extent()) for t in texts if t.get_text() and t.get_visible()
    ]
    page = figure.bbox.padded(1)
    for k, (text, box) in enumerate(boxes):
        if not (page.contains(box.x0, box.y0) and page.contains(box.x1, box.y1)):
            yield f"{text} is clipped"
        yield from (
            f"{text} is over {t}" for t, other in boxes[:k] if box.padded(-1).overlaps(other)
        )
    for legend in figure.legends:
        if any(legend.get_window_extent().overlaps(axes.bbox) for axes in figure.axes):
            yield "the legend is over a plot"


@pytest.fixture
def drawn(monkeypatch):
    """The texts of each figure that is saved. One with a fault fails the test."""
    found, write = [], canvas.write_figure

    def check(figure, file):
        assert list(faults_of(figure)) == [], file.name
        found.append([text.get_text() for text in figure.findobj(lambda x: hasattr(x, "get_text"))])
        write(figure, file)

    monkeypatch.setattr(canvas, "write_figure", check)
    return found


def column(page, number, tables="#evidence table"):
    cells = page.locator(tables).first.locator(f"tbody tr:visible td:nth-child({number})")
    return cells.all_inner_texts()


def test_the_page_sorts_filters_and_exports(tmp_path, visit):
    rows = [row("b", warm=2.0), row("a", warm=9e-4), row("c", warm=0.03), row("b", measure="solve")]
    planted(tmp_path / "run", *rows, row("d", status="timeout", reason="slow"))
    report(tmp_path / "run")
    page = visit(tmp_path / "run" / "report.html")
    warm = page.get_by_role("button", name="warm").first
    warm.click()
    assert column(page, 4) == ["900 µs", "30.0 ms", "2.00 s", ""]
    warm.click()
    assert column(page, 2) == ["b", "c", "a", "d"]

    page.select_option("[name=status]", "ok")
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").first.click()
    saved = pd.read_csv(download.value.path())
    assert saved[["backend", "warm (s)"]].values.tolist() == [["b", 2], ["c", 0.03], ["a", 9e-4]]
    page.fill("[name=words]", "GRADIENT 30.0")
    assert column(page, 2) == ["c"]
    assert page.locator("#evidence table:visible").count() == 1
    assert page.locator("output").inner_text() == "1 of 5 rows"


@pytest.mark.parametrize(
    "part", ["networks", *(pytest.param(p, marks=pytest.mark.slow) for p in ("full", "petab"))]
)
def test_a_published_page_is_made_again_and_fits(part, tmp_path, visit, drawn):
    report(ROOT / "results" / part, "--all-figures", "--out", tmp_path / "out")
    for width in (390, 1400):
        page = visit(tmp_path / "out" / "report.html", width)
        assert page.locator("img").count() == len(drawn)
        assert page.eval_on_selector_all(
            ".scroll", "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)"
        )
    assert len(drawn) >= 5


def test_users_text_stays_text_everywhere(tmp_path, visit, drawn, capsys):
    rows = [row(name, measure=measure) for name in NASTY for measure in ("gradient", "fit")]
    rows.append(row("x", status="failed", reason=" ".join(NASTY) + "\x1b[2J"))
    planted(run := tmp_path / "run", *rows, problem=ALL, column=ALL, parameter=ALL)
    report(run, "--export=csv,latex,markdown", "--verbose")
    printed, page = capsys.readouterr().out, visit(run / "report.html", 400)
    assert "\x1b" not in printed
    assert page.title() == "Which solver should I adopt?"
    rendered = MarkdownIt("commonmark").enable("table").render((run / "report.md").read_text())
    from_markdown = page.context.new_page()
    from_markdown.set_content(re.sub("<img[^>]*>", "", rendered))
    for shown in (page, from_markdown):
        assert set(column(shown, 2, 'table:has(th:has-text("status"))')) == {*NASTY, "x"}
        assert f"x: {' '.join(NASTY)}\\x1b[2J" in shown.inner_text("body")
    assert all(text in printed for text in [*NASTY, ALL])

    table = next(run.glob("tables/001*.csv")).read_text()
    names = {line[1] for line in csv.reader(io.StringIO(table))}
    assert names == {"backend", "x", *NASTY} ^ {"=1+1", "'=1+1"}
    latex = next(run.glob("tables/001*.tex")).read_text()
    assert all(f"& {text} &" in latex for text in (r"a\textbar{}b", r"\$x\_", "{[}red{]}"))
    ratios, *others = drawn
    assert {r"\$x_", "[red]"} < {text.partition(": 1.00×")[0] for text in ratios}
    assert len(others) == 3
    assert all({r"\$x_", "[red]"} < set(texts) for texts in others)


def test_latex_has_greek_and_no_ligatures():
    assert latex_text("θ_Ω --tol 5%") == r"$\theta$\_$\Omega$ -{}-tol 5\%"


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([row("a")], "Use a at tol"),
        ([row("a", status="failed", reason="it broke")], "a (failed: it broke)"),
        ([], "Nothing was measured."),
    ],
    ids=["one backend", "only failures", "no rows"],
)
def test_all_formats_open_with_the_same_answer_however_little_there_is(
    tmp_path, visit, capsys, rows, said
):
    planted(run := tmp_path / "run", *rows)
    report(run)
    page = visit(run / "report.html", 400).inner_text("body")
    for text in (capsys.readouterr().out, (run / "report.md").read_text(), page):
        assert said in text.partition("float64")[0]


def test_runs_and_studies_of_the_first_release_merge_and_stay_as_they_are(tmp_path, capsys):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    before = {file: file.read_bytes() for file in stored.rglob("*.json")}
    planted(tmp_path / "other", row("a", host="far", hardware="Z80 (1 core)"), planned=2)
    report(stored, tmp_path / "other", "--out", out := tmp_path / "out")
    assert {file: file.read_bytes() for file in stored.rglob("*.json")} == before
    assert len(pd.read_csv(out / "results.csv")) == 3
    text = (out / "report.md").read_text()
    assert all(part in text for part in ("on Z80 (1 core)", "ensemble study", "1 of its 2"))
    for words, cause in [
        ([stored, "--out", out], "holds an earlier report"),
        ([stored, "--out", stored / "run", "--overwrite"], "holds a run or a study"),
        ([tmp_path / "nowhere"], "is not a stored run or study"),
    ]:
        assert main(["report", *map(str, words)]) == 2
        assert cause in capsys.readouterr().err


def test_a_long_report_leaves_out_only_what_it_says(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("odearena.report.compose._LONG", 1)
    monkeypatch.setattr("odearena.report.compose._MOST_FIGURES_IF_LONG", 1)
    planted(run := tmp_path / "run", row("a"), row("a", measure="fit"))
    report(run, "--verbose")
    shown, text = capsys.readouterr().out, (run / "report.md").read_text()
    assert all(part in shown for part in ("Use a at", "too long", "2 more figures"))
    assert ("| status" in text, "status" in shown) == (True, False)
    assert len(list(run.glob("figures/*.png"))) == 1
    report(run, "--all-figures")
    assert len(list(run.glob("figures/*.png"))) == 3


def test_a_crowded_figure_keeps_those_whom_the_answer_names(tmp_path, drawn):
    crowd = [row(f"slow{k}", 1.0) for k in range(40)]
    last = [row("winner"), row("wrong", 1e-5, error=0.5, status="inaccurate")]
    planted(run := tmp_path / "run", row("broken", status="failed"), *crowd, *last)
    report(run)
    ratios, texts = drawn
    unwrapped = [text.replace("\n", " ") for text in ratios]
    assert "line: time for 100,000 gradients (10 of 41 backends)" in unwrapped
    assert "line: time against gradient error (30 of 42 backends)" in texts
    shown = {each["backend"] for each in crowd + last} & set(texts)
    assert shown == {"winner", "wrong", *(f"slow{k}" for k in range(28))}
    assert "| slow39 " in (run / "report.md").read_text()


def test_a_figure_shows_the_recommended_and_the_dropped(tmp_path, drawn):
    dropped = row("b", status="dropped", rough_s=0.1, gradient_error=1e-3)
    planted(run := tmp_path / "run", row("a"), row("baseline", 1e-5), dropped)
    report(run)
    (texts,) = drawn
    assert {"recommended", "baseline (baseline)", "b", "hollow: dropped, rough time"} < set(texts)


def test_damaged_curves_are_named(tmp_path, capsys):
    planted(run := tmp_path / "run", row("a", measure="fit"))
    (run / "curves" / "line.json").write_text("[]")
    assert main(["report", str(run)]) == 2
    assert "line.json: is damaged" in capsys.readouterr().err
