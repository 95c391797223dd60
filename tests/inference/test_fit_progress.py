"""A fit tells what it knows as soon as it knows it."""

import pytest
from support import DECAY_DATA, command, one_state

from odearena.inference import fit, fitter


def test_the_estimate_is_on_the_screen_even_if_the_reference_never_confirms_it(write_problem):
    done = command("fit", write_problem(one_state(), DECAY_DATA), "--reference-timeout", "1e-9")
    assert "at k = 0.5; the reference now checks it" in done.stderr
    assert "unscored" in done.stderr


@pytest.mark.usefixtures("fits_here")
def test_each_iteration_and_the_estimate_come_before_the_reference(write_problem, monkeypatch):
    events = []
    confirmed = fitter.confirmed

    def confirming(*args, **options):
        events.append(("confirming",))
        return confirmed(*args, **options)

    monkeypatch.setattr(fit, "_TELL_EVERY_S", 0)
    monkeypatch.setattr(fit, "report_progress", lambda *facts: events.append(facts))
    monkeypatch.setattr(fitter, "confirmed", confirming)
    assert not command("fit", write_problem(one_state(), DECAY_DATA)).returncode
    _, *iterations, (estimate,), (last,) = events
    losses = [float(text.rpartition(" ")[2]) for *_, text in iterations]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 1e-12 < losses[0]
    assert (estimate.parameters, last) == ({"k": pytest.approx(0.5)}, "confirming")
