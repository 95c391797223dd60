"""What a PEtab problem says is applied or refused, and none is too large to be turned away."""

import json
import math

import libsbml
import pytest
from petab_files import DECAY, petab, readings, sbml
from support import command

import odearena
from odearena.readers import limits
from odearena.reference.at_guess import solve_at_guess

OBSERVE = "observableId | observableFormula | noiseFormula\n"
PARAMETER = "parameterId | lowerBound | upperBound | nominalValue | estimate"
AFTER_SETTLING = "experimentId | time | conditionId\ne | -inf | \ne | {} | "
A = [2 * math.exp(-0.5), 2 * math.exp(-1)]  # at the usual problem's two times


def outputs(path):
    return solve_at_guess(odearena.load(path)).outputs.value


def edited(model, edit):
    document = libsbml.readSBMLFromString(model)
    edit(document.getModel())
    return libsbml.writeSBMLToString(document)


def in_a_point(size, level=(3, 2), **parts):
    def edit(model):
        model.getCompartment(0).setSpatialDimensions(0)
        if size is None:
            model.getCompartment(0).unsetSize()

    species = {"A": {"InitialAmount": 8.0}}
    reactions = [("A", "", "k * A")]
    return edited(
        sbml(species, {"k": 1}, reactions, compartment=size or 1, level=level, **parts), edit
    )


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (in_a_point(4), 4),
        (in_a_point(None, initial={"cell": "4"}), 4),
        (in_a_point(None), 1),
        (in_a_point(None, level=(2, 4)), 1),
    ],
    ids=["a size", "an assigned size", "no size", "level 2"],
)
def test_a_compartment_of_no_dimensions_divides_by_any_size_it_has(tmp_path, model, size):
    right = [8 / size * math.exp(-0.5 * t / size) for t in (1, 2)]
    assert outputs(petab(tmp_path, model)) == pytest.approx(right)


def test_a_table_cannot_give_a_point_its_only_size(tmp_path):
    with pytest.raises(odearena.InputError, match="compartment cell: a table sets its size"):
        odearena.load(petab(tmp_path, in_a_point(None), condition="conditionId | cell\nc | 4"))


def test_a_stoichiometry_may_be_a_fraction(tmp_path):
    fraction = (
        '<speciesReference species="A"><stoichiometryMath>'
        '<math xmlns="http://www.w3.org/1998/Math/MathML"><cn type="rational">1<sep/>4</cn></math>'
        "</stoichiometryMath></speciesReference>"
    )
    model = sbml({"A": 2.0}, {"k": 1}, [("A", "", "4 * k * A")], level=(2, 4))
    before, _, rest = model.partition("<speciesReference ")
    model = before + fraction + rest.partition("/>")[2]
    assert outputs(petab(tmp_path, model)) == pytest.approx(A)


@pytest.mark.parametrize("start", [10, -3, 0])
@pytest.mark.parametrize(
    ("parts", "supply"),
    [
        ({"initial": {"s": "1 + time"}}, 1),
        ({"events": [("time >= 5", {"s": "3"}, {"InitialValue": True})]}, 3),
        ({"events": [("time >= -1 && time < 1", {"s": "s + 1"}, {"InitialValue": True})]}, 1),
    ],
    ids=["an initial assignment", "a later event", "a trigger that holds at 0"],
)
def test_a_pre_equilibration_starts_at_time_0(tmp_path, start, parts, supply):
    model = sbml({"A": 0.0}, {"k": 1, "s": 1}, rates={"A": "s - k * A"}, **parts)
    tables = {"experiment": AFTER_SETTLING.format(start), "measurement": readings(2, ("e", start))}
    assert outputs(petab(tmp_path, model, 2, **tables)) == pytest.approx([supply / 0.5])


def test_an_observable_of_version_1_may_use_others_in_any_order(tmp_path):
    chain = "".join(f"z{k + 1} | z{k} | 1\n" for k in range(1500))
    table = OBSERVE + f"y | 2 * z1500 + A | w\n{chain}z0 | A | 1\nw | z0 | 1\nA | 7 | 1"
    found = solve_at_guess(odearena.load(petab(tmp_path, observable=table)))
    assert found.outputs.value == pytest.approx([3 * a for a in A])
    assert found.chi2 == pytest.approx((3 - 1.2 / A[0]) ** 2 + (3 - 0.7 / A[1]) ** 2)


@pytest.mark.parametrize(
    ("version", "rows", "message"),
    [
        (1, "y | z | 1\nz | 2 * y | 1", "observableFormula: its value is circular: . → . → ."),
        (1, "y | y | 1", "line 2, column observableFormula: its value is circular"),
        (1, "y | z | 1\nz | observableParameter1_z | 1", "line 2, .* z has placeholders"),
        (2, "y | z | 1\nz | A | 1", "line 2, .* does not allow the observable z"),
        (2, "y | A | z\nz | A | 1", "noiseFormula: .* does not allow the observable z"),
    ],
)
def test_an_observable_that_cannot_use_another_is_refused(tmp_path, version, rows, message):
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(petab(tmp_path, version=version, observable=OBSERVE + rows))


def with_column(folder, version, table, column, cell):
    path = petab(folder, version=version)
    header, *rows = (folder / f"{table}s.tsv").read_text().splitlines()
    lines = [f"{header}\t{column}", *(f"{row}\t{cell}" for row in rows)]
    (folder / f"{table}s.tsv").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("version", "table", "column", "cell", "advice"),
    [
        (1, "observable", "observableTransformations", "log", "'observableTransformation'"),
        (1, "observable", "noiseDistrib", "laplace", "'noiseDistribution'"),
        (1, "observable", "noiseDist", "laplace", "'noiseDistribution'"),
        (1, "observable", "obsTrafo", "log", "'observableTransformation'"),
        (1, "observable", "observableTransformations", "ln", "'observableTransformation'"),
        (1, "measurement", "preeqId", "c", "'preequilibrationConditionId'"),
        (1, "measurement", "obsParams", "2", "'observableParameters'"),
        (2, "observable", "Noise distribution", "laplace", "'noiseDistribution'"),
        (2, "observable", "observableTransformation", "log", "as in log-normal"),
        (1, "measurement", "preEquilibrationConditionID", "c", "'preequilibrationConditionId'"),
        (1, "measurement", "noise_parameters", "2", "'noiseParameters'"),
        (1, "measurement", "observableTransformation", "log", "in the observable table"),
        (1, "measurement", "noiseDistribution", "laplace", "in the observable table"),
        (2, "measurement", "simulationConditionId", "c", "'experimentId'"),
        (1, "parameter", "priorParameters", "0;1", "'objectivePriorParameters'"),
        (1, "parameter", "objectivPriorType", "normal", "'objectivePriorType'"),
        (2, "parameter", "objectivePriorType", "normal", "'priorDistribution'"),
    ],
)
def test_a_near_miss_of_a_column_is_refused(tmp_path, version, table, column, cell, advice):
    message = f"{table}s.tsv: line 2, column {column}: .*{advice}"
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(with_column(tmp_path, version, table, column, cell))


@pytest.mark.parametrize(
    ("version", "table", "column", "cell"),
    [
        (1, "measurement", "experimentId", "first"),
        (1, "measurement", "measurement_raw", "3"),
        (1, "observable", "observableAnnotation", "by western blot"),
        (1, "measurement", "observableTransformation", "lin"),
        (1, "parameter", "parameterType", "dynamic"),
        (2, "parameter", "parameterScale", "log10"),
    ],
)
def test_a_column_of_ones_own_is_noted_and_changes_nothing(tmp_path, version, table, column, cell):
    plain = odearena.load(petab(tmp_path, version=version))
    problem = odearena.load(with_column(tmp_path, version, table, column, cell))
    assert problem.digest() == plain.digest()
    assert problem.notes[0].endswith(f"they are not used: {column}")


def test_only_check_uses_a_nominal_value_outside_its_bounds(tmp_path):
    path = petab(tmp_path, parameter=f"{PARAMETER}\nk | 0.01 | 0.45 | 0.5 | 1")
    checked = json.loads(command("check", path, "--json").stdout)
    assert checked["chi2"] == pytest.approx((A[0] - 1.2) ** 2 + (A[1] - 0.7) ** 2)
    problem = odearena.load(path)
    assert problem.bounds.tolist() == [[0.01], [0.45]]
    assert problem.guess == [0.45]
    fitted = odearena.fit(problem)
    assert fitted.status == "ok"
    assert fitted.parameters["k"] == pytest.approx(0.45)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            f"{PARAMETER}\nk | 0 | 1 | 0.5 | true\ncell | 2 | 2 | 1 | true",
            "line 3, column nominalValue: both bounds of cell are 2",
        ),
        (
            f"{PARAMETER} | priorDistribution | priorParameters\n"
            "k | 0 | 1 | 0.5 | true | normal | 0;1\ncell | 2 | 3 | 1 | true",
            "line 3, column nominalValue: its prior does not allow 1",
        ),
    ],
)
def test_a_nominal_value_that_the_table_rules_out_is_refused(tmp_path, table, message):
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(petab(tmp_path, version=2, parameter=table))


def constrained(text):
    return edited(DECAY, lambda m: m.createConstraint().setMath(libsbml.parseL3Formula(text)))


def test_a_constraint_is_checked(tmp_path):
    assert outputs(petab(tmp_path, constrained("A > 0.5 && k < 1"))) == pytest.approx(A)
    message = rf"at the guess, .*line \d+, constraint: .* fails at t = {2 * math.log(2):.4f}"[:-1]
    with pytest.raises(odearena.InputError, match=message):
        odearena.load(petab(tmp_path, constrained("A > 1")))


def test_two_initial_assignments_to_one_symbol_are_refused(tmp_path):
    model = sbml({"A": 2.0}, {"k": 1, "c": 1}, rates={"A": "k"}, initial={"A": "1", "c": "2"})
    with pytest.raises(odearena.InputError, match="for A: it is assigned twice"):
        odearena.load(petab(tmp_path, model.replace('symbol="c"', 'symbol="A"')))


def nested_functions(body):
    functions = {f"f{k + 1}": f"lambda(x, {body.replace('f', f'f{k}')})" for k in range(40)}
    functions["f0"] = "lambda(x, x)"
    return sbml({"A": 2.0}, {"k": 1}, rates={"A": "-k * f40(A)"}, functions=functions)


def in_place_of_k(text):
    return DECAY.replace("<ci> k </ci>", text)


def test_what_is_long_or_repeats_itself_is_read(tmp_path):
    assert outputs(petab(tmp_path, nested_functions("(f(x) + f(x)) / 2"))) == pytest.approx(A)
    long_sum = "<apply><plus/><ci>k</ci>" + "<cn>0</cn>" * 3000 + "</apply>"
    assert outputs(petab(tmp_path, in_place_of_k(long_sum))) == pytest.approx(A)


TOO_LARGE = {
    "100,000 terms": {"model": nested_functions("f(f(x)) + 1")},
    "1,000 levels": {"model": in_place_of_k("<apply><abs/>" * 10**5 + "</apply>" * 10**5)},
    "20,000 operands": {"model": in_place_of_k(f"<apply><plus/>{'<pi/>' * 10**5}</apply>")},
    "a number in it is beyond": {"observable": OBSERVE + "y | A * 9^9^9^9 | 1"},
    "an exponent is beyond": {"observable": OBSERVE + "y | A * 1e999999999 | 1"},
    "20,000 characters": {"observable": OBSERVE + f"y | {'+'.join(map(str, range(9999)))} | 1"},
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_what_would_never_end_is_refused(tmp_path, message):
    with pytest.raises(odearena.InputError, match=rf"line \d+.*{message}"):
        odearena.load(petab(tmp_path, **TOO_LARGE[message]))


def test_aliases_are_read_unless_they_stand_for_too_much(tmp_path):
    path = petab(tmp_path, version=2)
    text = path.read_text()
    path.write_text(text + "mapping_files: &none []\ncondition_files: *none")
    assert outputs(path) == pytest.approx(A)
    nested = "".join(f"\n- &a{k + 1} [{f'*a{k}, ' * 10}]" for k in range(9))
    for value in (f"\n- &a0 x{nested}", "&itself [*itself]"):
        path.write_text(f"{text}id: {value}")
        with pytest.raises(odearena.InputError, match="over the limit of 10,000 entries"):
            odearena.load(path)


def test_the_limit_on_rows_is_for_all_files_of_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINES", 3)
    path = petab(tmp_path)
    assert odearena.load(path).reading_count == 2
    (tmp_path / "more.tsv").write_bytes((tmp_path / "measurements.tsv").read_bytes())
    path.write_text(
        path.read_text().replace("- measurements.tsv", "- measurements.tsv\n  - more.tsv")
    )
    with pytest.raises(odearena.InputError, match=r"more\.tsv: .* limit of 3 rows"):
        odearena.load(path)
