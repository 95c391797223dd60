"""What a report says of a script: whether its call is right, and what would be faster."""

import shlex
from collections.abc import Iterator

from odearena.report.answer import interval_of
from odearena.report.document import Answer, AnswerLine, Pick
from odearena.report.evidence import Row, distinct, having, measured, silently_wrong
from odearena.report.faults import faults
from odearena.report.ranking import fastest_first, ratio, shown_error
from odearena.report.recommendation import TOTAL
from odearena.report.script_rivals import ScriptRivals
from odearena.report.tables.cells import (
    counted,
    duration,
    listing,
    seconds,
    what_resolves,
    with_interval,
)
from odearena.report.tables.of_scripts import brief_script_table
from odearena.stats.ratios import Ratio
from odearena.store.columns import YOURS, YOURS_WITH_FLAGS
from odearena.store.variables import added_flags

_LIBRARIES = {"jax.experimental.ode": "JAX's odeint", "scipy.integrate": "SciPy"}
_FRAMEWORKS = {"jax": "JAX", "torch": "PyTorch", "numpy": "NumPy"}
_SUBJECTS = {"gradient": "gradient", "solve": "solution"}
# A relative error above this is too large to be called right without a word on it.
_ROUGH = 0.01


def script_answer(rivals: ScriptRivals) -> Answer:
    first = rivals.rows[0]
    setup = [first["variant"], "its solve alone" if _is_side_measure(rivals) else ""]
    compared = [*having([rivals.yours or first], backend=YOURS, status="ok"), *rivals.accurate]
    intervals = [interval_of(row["backend"], row["versus"]) for row in fastest_first(compared)]
    return Answer(
        first["problem"],
        ", ".join(filter(None, setup)),
        list(_lines(rivals)),
        " ".join([_verdict(rivals), _recommendation(rivals)]).strip(),
        f"one warm {rivals.measure}",
        intervals if len(intervals) > 1 else (),
        choice=_choice(rivals),
        table=brief_script_table(rivals),
    )


def _is_side_measure(rivals: ScriptRivals) -> bool:
    return rivals.measure == "solve" and bool(rivals.rows[0]["parameters"])


def _verdict(rivals: ScriptRivals) -> str:
    subject = _SUBJECTS[rivals.measure]
    yours = rivals.yours
    if yours is None:
        return "Your own call has not been measured."
    reason = yours["own_reason"].rstrip(".")
    if yours["status"] == "unscored":
        return f"odearena cannot tell whether your {subject} is right, since {reason}."
    if yours["status"] == "inaccurate":
        wrong = "is wrong" if silently_wrong([yours]) else "is not accurate enough"
        if rivals.about["has_fixed_steps"]:  # which are not tried any shorter
            wrong = "is wrong, perhaps because your steps are too long"
        return f"Your {subject} {wrong}: {reason.replace(f'the {subject} is', 'it is', 1)}."
    if yours["status"] != "ok":
        return f"Your own call gives no {subject} to score: {reason}."
    error = shown_error(yours)
    if error > _ROUGH:
        cause = "steps" if rivals.about["has_fixed_steps"] else "tolerance"
        return f"Your {subject} is only roughly right: at your {cause}, it is off by {error:.0%}."
    bound = "below" if error <= (yours["error_floor"] or 0) else "of"
    return f"Your {subject} is right, with a relative error {bound} {error:.0e}."


def _recommendation(rivals: ScriptRivals) -> str:
    yours = rivals.yours
    if yours is None or yours["status"] == "unscored" or not rivals.others:
        return ""
    if yours["status"] != "ok":
        if rivals.leaders:
            best = rivals.accurate[0]
            nearest = rivals.leaders[0]
            sentence = f"Use {best['backend']}, whose error is {shown_error(best):.0e}."
            if nearest["key"] != best["key"]:
                sentence += f" {nearest['backend']} is a smaller change, and is right too."
            return sentence
        if needed := yours["needed_tol"]:
            atol = yours["atol"] * needed / yours["tol"]
            return f"Set rtol to {needed:g} and atol to {atol:g}."
        return "No backend that was tried is right here."
    gains = _gains(rivals)
    if not gains:
        work = counted(rivals.calls, rivals.measure)
        return f"Keep your call. Nothing that is as accurate is clearly faster for {work}."
    best = gains[-1]
    if not _gain(rivals, best).is_slower:
        own, other = (duration(row[TOTAL]) for row in rivals.totals(best))
        work = counted(rivals.calls, rivals.measure)
        return (
            f"Use {best['backend']}, which is as accurate and starts sooner. It takes {other} for "
            f"{work}, where your call takes {own}."
        )
    factor = with_interval(_gain(rivals, best), "×")
    sentences = [f"Use {best['backend']}, which is as accurate and {factor} as fast."]
    if calls := rivals.calls_to_pay(best):
        sentences.append(f"It takes longer to compile, which pays after {counted(calls, 'call')}.")
    if gains[0]["key"] != best["key"] and _gain(rivals, gains[0]).is_slower:
        factor = with_interval(_gain(rivals, gains[0]), "×")
        sentences.append(f"{gains[0]['backend']} is a smaller change, and is {factor} as fast.")
    return " ".join(sentences)


def _gains(rivals: ScriptRivals) -> list[Row]:
    """The leaders that are worth a change, from the smallest change to the largest gain."""
    return [row for row in rivals.leaders if _pays(rivals, row)]


def _pays(rivals: ScriptRivals, row: Row) -> bool:
    """Whether the row is done sooner, and clearly so either by its warm calls or in all."""
    gain_in_all = ratio(*rivals.totals(row), TOTAL)
    return gain_in_all.is_slower or (_gain(rivals, row).is_slower and gain_in_all.log > 0)


def _choice(rivals: ScriptRivals) -> str:
    yours = rivals.yours
    if yours is None or yours["status"] == "unscored":
        return ""
    if yours["status"] != "ok":
        return str(rivals.accurate[0]["backend"]) if rivals.accurate else ""
    gains = _gains(rivals)
    return str(gains[-1]["backend"]) if gains else YOURS


def _gain(rivals: ScriptRivals, row: Row) -> Ratio:
    assert rivals.yours is not None
    return ratio(rivals.yours, row)


def _lines(rivals: ScriptRivals) -> Iterator[AnswerLine]:
    about = rivals.about
    yours = rivals.yours
    description = rivals.rows[0]["about"]["description"]
    time = f"{seconds(yours['median_s'])} for " if yours and yours["median_s"] else ""
    yield AnswerLine("Yours", f"{time}{description}.", is_brief=True)

    library = _LIBRARIES.get(about["library"], about["library"])
    scopes = {f"Within {library}": rivals.within_library(rivals.accurate)}
    if about["framework"] != "numpy":
        framework = _FRAMEWORKS[about["framework"]]
        scopes[f"Within {framework}"] = rivals.within_framework(rivals.accurate)
    scopes["Fastest of all"] = rivals.accurate
    named: list[Row] = []
    for label, rows in scopes.items() if rivals.others and measured(rivals.rows) else ():
        yield _best(label, rivals, rows, named)
    yield from _flags(rivals, named)
    yield from _passed_over(rivals)
    yield from faults(rivals.others)

    if about["kept_out"]:
        remark = f"They are left out, because your field {about['kept_out']}."
        yield AnswerLine("Other frameworks", remark, is_brief=True)
    what = "the solve and its gradient" if rivals.measure == "gradient" else "the solve"
    notes = [f"These times are for {what} alone, not for the whole step of your script."]
    yield AnswerLine("Note", " ".join([*notes, *rivals.rows[0]["about"]["notes"]]), is_brief=True)


def _best(label: str, rivals: ScriptRivals, rows: list[Row], named: list[Row]) -> AnswerLine:
    """The line for the fastest of the rows. `named` has those whose change has been spelt out."""
    if not rows:
        return AnswerLine(label, "Nothing else that was tried is accurate enough.", is_brief=True)
    best = rows[0]
    yours = rivals.yours
    fact = f"error {shown_error(best):.0e}"
    is_change = yours is None or yours["status"] != "ok"
    remark = ""
    if yours and yours["median_s"]:
        gain = _gain(rivals, best)
        if gain.log >= 0:
            fact = f"{with_interval(gain, '×')} as fast"
        else:
            fact = f"{with_interval(gain.inverse, '×')} as slow when warm"
        is_change = is_change or _pays(rivals, best)
        remark = "Keep yours."
        if gain.log > gain.margin and not gain.is_resolved:
            remark = f"That is not certain yet. {what_resolves(gain)}"
        elif not gain.is_resolved:
            remark = "That is not clearly different from yours."
    if is_change:
        is_new = all(row["key"] != best["key"] for row in named)
        remark = _change_to(rivals, best) if is_new else ""
        named.append(best)
    return AnswerLine(label, remark, [Pick(best["backend"], fact)], is_brief=bool(remark))


def _change_to(rivals: ScriptRivals, row: Row) -> str:
    flags = " with the flags below" if _flags_of(rivals, row) else ""
    if row["backend"] == YOURS_WITH_FLAGS:
        return "Keep your call, and set the flags below."
    if spelling := rivals.about["changes"][row["backend"]]:
        call = spelling.replace("{rtol}", f"{row['tol']:g}").replace("{atol}", f"{row['atol']:g}")
        is_other_dtype = rivals.yours and rivals.yours["dtype"] != row["dtype"]
        dtype = f" in {row['dtype']}" if is_other_dtype else ""
        return f"Call {call}{dtype}{',' if flags else ''}{flags}."
    if not (row["exports"] and rivals.about["source"]):
        return "Your field must be written again for it."
    words = ["odearena", "export", "--script", rivals.about["source"], "-b", row["backend"]]
    if rivals.about["call"] > 1:
        words += ["--call", str(rivals.about["call"])]
    if not rivals.yours or row["tol"] != rivals.yours["tol"]:
        words += ["--tol", f"{row['tol']:g}"]
    return f"`{shlex.join(words)}` writes your field and this call for it."


def _flags_of(rivals: ScriptRivals, row: Row) -> list[str]:
    """The flags that the row's worker had, and the script's own call had not."""
    own = rivals.yours["details"].get("environment", {}) if rivals.yours else {}
    return added_flags(own, row["details"].get("environment", {}))


def _flags(rivals: ScriptRivals, named: list[Row]) -> Iterator[AnswerLine]:
    in_place = having(named, framework=rivals.about["framework"])
    if flags := list(dict.fromkeys(flag for row in in_place for flag in _flags_of(rivals, row))):
        remark = f"Set {' and '.join(flags)} before JAX is imported."
        if "EQX_ON_ERROR=nan" in flags:
            remark += " A solve that fails then raises nothing, so check its result."
        yield AnswerLine("Flags", remark, is_brief=True)


def _passed_over(rivals: ScriptRivals) -> Iterator[AnswerLine]:
    """A reader of the table would wonder why a faster row is not the answer."""
    entered = distinct(rivals.accurate, "backend")
    best = [*rivals.accurate[:1], *([rivals.yours] if rivals.yours else [])]
    shortest = min((row["median_s"] for row in having(best, status="ok")), default=0)
    faster = [
        row
        for row in having(rivals.others, status="ok", is_baseline=False)
        if row["backend"] not in entered and row["median_s"] < shortest
    ]
    if names := distinct(faster, "backend"):
        verb = "is" if len(names) == 1 else "are"
        yield AnswerLine(
            "Passed over", f"{listing(names)} {verb} faster, but less accurate.", is_brief=True
        )
