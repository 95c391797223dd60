"""The inner loops of the first solve, which `llvm_routines.py` compiles. They also run as they are.

They solve the same equations as `newton.py` and `sensitivity.py` do, one step at a time. They give
up wherever anything is unusual, and those modules then take over.

The stages of a step are `Rows`, with stage k of state i in row STAGES × i + k. Each lane is one
right-hand side. In the eigenbasis, a state's rows are the real and the imaginary part for each
eigenvalue in turn. A complex entry of the factors is two rows, with a lane for each eigenvalue.
"""

from math import ceil, inf
from typing import NamedTuple

from numpy import maximum

from odearena.model.printing.llvm_routines import LANES, Floats, Ints, Kernel, Rows
from odearena.reference.newton import DIVERGED, MOST_ITERATIONS, MOST_MATRICES, MOST_NOISE
from odearena.reference.radau import MIDDLE, STAGES

_SYSTEMS = STAGES // 2
_EPSILON = 2.0**-52
_FAR_TOO_LONG = 10.0  # an error, over what is allowed, that more iterations would not mend
_MOST_UNDEFINED = 4  # tries at which the rate has no value
# A try at a step gives its error over what is allowed, or else one of these.
_NOT_CONVERGED = -1.0
_UNDEFINED = -2.0


class System(NamedTuple):
    """The matrices λ / h − J, or their transposes. `factors.py` describes the operations."""

    states: int
    entry_count: int  # of J
    rows: Ints
    columns: Ints
    places: Ints  # of J's entries among those of the factors, whose diagonal comes first
    filled_count: int
    elimination_count: int
    eliminations: Ints
    substitution_count: int
    substitutions: Ints
    eigenvalues: Rows
    slopes: Floats
    into_basis: Floats
    out_of_basis: Floats
    # These are room to work in.
    factors: Rows
    zeros: Rows
    parts: Rows
    change: Rows
    stages: Rows
    summary: Rows


def _factorise(system: System, jacobian: Floats, h: float) -> None:
    factors = system.factors
    for k in range(2 * system.filled_count):
        factors[k] = 0.0
    for i in range(system.states):
        factors[2 * i] = system.eigenvalues[0] / h
        factors[2 * i + 1] = system.eigenvalues[1] / h
    for k in range(system.entry_count):
        factors[2 * system.places[k]] -= jacobian[k]
    for k in range(system.elimination_count):
        operation = system.eliminations[3 * k :]
        target = 2 * operation[0]
        a = 2 * operation[1]
        b = 2 * operation[2]
        real = factors[a] * factors[b] - factors[a + 1] * factors[b + 1]
        imaginary = factors[a] * factors[b + 1] + factors[a + 1] * factors[b]
        if target == b:
            square = factors[a] * factors[a] + factors[a + 1] * factors[a + 1]
            factors[target] = factors[a] / square
            factors[target + 1] = -factors[a + 1] / square
        elif target == a:
            factors[target] = real
            factors[target + 1] = imaginary
        else:
            factors[target] -= real
            factors[target + 1] -= imaginary


def _mix(states: int, target: Rows, base: Rows, scale: float, matrix: Floats, rows: Rows) -> None:
    """Sets the target to base + scale × matrix @ rows, for the stages of each state."""
    for i in range(states):
        of_state = rows[STAGES * i :]
        # Five sums at a time do not have to wait for each other.
        for half in range(2):
            weights = matrix[5 * STAGES * half :]
            first = weights[0] * of_state[0]
            second = weights[STAGES] * of_state[0]
            third = weights[2 * STAGES] * of_state[0]
            fourth = weights[3 * STAGES] * of_state[0]
            fifth = weights[4 * STAGES] * of_state[0]
            for j in range(STAGES - 1):
                row = of_state[j + 1]
                first += weights[j + 1] * row
                second += weights[j + 1 + STAGES] * row
                third += weights[j + 1 + 2 * STAGES] * row
                fourth += weights[j + 1 + 3 * STAGES] * row
                fifth += weights[j + 1 + 4 * STAGES] * row
            k = STAGES * i + 5 * half
            target[k] = base[k] + scale * first
            target[k + 1] = base[k + 1] + scale * second
            target[k + 2] = base[k + 2] + scale * third
            target[k + 3] = base[k + 3] + scale * fourth
            target[k + 4] = base[k + 4] + scale * fifth


def _correct(system: System, h: float) -> None:
    """Takes the rates in `change`, and leaves Newton's change of the `stages` there."""
    states = system.states
    change = system.change
    parts = system.parts
    _mix(states, change, change, -1.0 / h, system.slopes, system.stages)
    _mix(states, parts, system.zeros, 1.0, system.into_basis, change)
    for k in range(system.substitution_count):
        operation = system.substitutions[3 * k :]
        target = parts[STAGES * operation[0] :]
        entry = system.factors[2 * operation[1] :]
        source = parts[STAGES * operation[2] :]
        for e in range(_SYSTEMS):
            real = entry[0, e] * source[2 * e] - entry[1, e] * source[2 * e + 1]
            imaginary = entry[0, e] * source[2 * e + 1] + entry[1, e] * source[2 * e]
            if operation[0] == operation[2]:
                target[2 * e] = real
                target[2 * e + 1] = imaginary
            else:
                target[2 * e] -= real
                target[2 * e + 1] -= imaginary
    _mix(states, change, system.zeros, 1.0, system.out_of_basis, parts)


class Stepping(NamedTuple):
    """What the steps of one solve need. The unknown z is the state and then its tangent."""

    system: System
    rate: Kernel  # `with_tangent`
    rounding: Kernel
    jacobian: Kernel  # at a point for each seed. Its results include J's entries
    seed_count: int
    seeds: Floats
    picks: Ints  # of J's entries among those results
    p: Floats
    direction: Floats
    tol: float
    thresholds: Floats
    longest: float
    least_step: float
    nodes: Floats
    tail: Floats
    signs: Floats  # of the rounding errors, by stage and unknown
    inputs: int
    origin: int  # its place in u
    u_size: int
    # These are room to work in.
    times: Floats
    points: Floats  # z at each stage
    rates: Floats
    bounds: Floats
    results: Floats
    entries: Floats


class Steps(NamedTuple):
    """Room for the arrays of a `Window`. `z` has the start, and room for one row more."""

    most: int
    starts: Floats
    ends: Floats
    u: Floats
    z: Floats
    stages: Floats
    noise: Floats
    damping: Floats


def _has_rates(solve: Stepping, z: Floats, u: Floats, least_states: float) -> bool:
    """Evaluates the rates at the stages. A state that is a little below 0 may count as 0."""
    n = solve.system.states
    points = solve.points
    for i in range(n):
        least = least_states * solve.thresholds[i]
        for k in range(STAGES):
            y = z[i] + solve.system.stages[STAGES * i + k, 0]
            if least < y and y < 0.0:
                y = 0.0
            points[2 * n * k + i] = y
            points[2 * n * k + n + i] = z[n + i] + solve.system.stages[STAGES * i + k, 1]
    t = solve.times
    p = solve.p
    dp = solve.direction
    solve.rate(STAGES, solve.rates, t, 1, points, 2 * n, u, 0, p, 0, points[n:], 2 * n, dp, 0)
    y_mid = points[2 * n * MIDDLE :]
    solve.rounding(1, solve.bounds, t[MIDDLE:], 0, y_mid, 0, u, 0, p, 0, y_mid[n:], 0, dp, 0)

    # Lanes 0 and 1 get the rates of the state and the tangent, and the next two their rounding.
    total = 0.0
    for part in range(2):
        for i in range(n):
            unknown = n * part + i
            bound = _EPSILON * solve.bounds[unknown]
            if not bound < inf:
                bound = 0.0
            of_state = solve.system.change[STAGES * i :]
            for k in range(STAGES):
                total += solve.rates[2 * n * k + unknown]
                of_state[k, part] = solve.rates[2 * n * k + unknown]
                of_state[k, part + 2] = bound * solve.signs[2 * n * k + unknown]
    return abs(total) < inf


def _update_matrix(solve: Stepping, u: Floats, h: float, damping: Floats) -> None:
    system = solve.system
    n = system.states
    t = solve.times[MIDDLE:]
    y = solve.points[2 * n * MIDDLE :]
    solve.jacobian(solve.seed_count, solve.results, t, 0, y, 0, u, 0, solve.p, 0, solve.seeds, n)
    for k in range(system.entry_count):
        entry = solve.results[solve.picks[k]]
        if not abs(entry) < inf:
            entry = 0.0
        solve.entries[k] = entry
        if system.places[k] < n:
            damping[system.places[k]] = -h * entry
    _factorise(system, solve.entries, h)


def _summarise(solve: Stepping, z: Floats, i: int) -> None:
    """Applies the change to state i, and gives `summary` its move, its size and its tail."""
    system = solve.system
    summary = system.summary
    summary[0] = 0.0
    moved = 0.0 * summary[0]
    last = 0.0 * summary[0]
    before_last = 0.0 * summary[0]
    summary[0, 0] = z[i]
    summary[0, 1] = z[system.states + i]
    size = abs(summary[0])
    stages = system.stages[STAGES * i :]
    change = system.change[STAGES * i :]
    for k in range(STAGES):
        stages[k, 0] += change[k, 0]
        stages[k, 1] += change[k, 1]
    for k in range(STAGES):
        moved = maximum(moved, abs(change[k]))
        size = maximum(size, abs(summary[0] + stages[k]))
        before_last += solve.tail[k] * stages[k]
        last += solve.tail[STAGES + k] * stages[k]
    summary[0] = moved
    summary[1] = size
    summary[2] = maximum(abs(last), abs(before_last))


def _try_step(solve: Stepping, steps: Steps, number: int, h: float) -> float:
    """Solves one step by Newton's iteration, and returns its error over what is allowed."""
    system = solve.system
    summary = system.summary
    n = system.states
    z = steps.z[2 * n * number :]
    u = steps.u[solve.u_size * number :]
    noises = steps.noise[2 * n * number :]
    newton_tol = max(0.03 * solve.tol, 50.0 * _EPSILON)
    for k in range(STAGES):
        solve.times[k] = h * solve.nodes[k]
    for k in range(STAGES * n):
        system.stages[k] = 0.0
    matrix_count = 0
    needs_matrix = True
    divergence_limit = 0.0
    last_unsettled = inf
    unsettled_before_last = inf
    for iteration in range(MOST_ITERATIONS):
        if not _has_rates(solve, z, u, 0.0):  # noqa: SIM102 (`and` would evaluate both)
            if not _has_rates(solve, z, u, -solve.tol):
                return _UNDEFINED
        if needs_matrix:
            _update_matrix(solve, u, h, steps.damping[n * number :])
            matrix_count += 1
        _correct(system, h)

        unsettled = 0.0
        error = 0.0
        least_error = 0.0
        furthest = 0.0
        largest = 0.0
        loudest = 0.0
        total = 0.0
        for i in range(n):
            _summarise(solve, z, i)
            furthest = max(furthest, summary[0, 0])
            largest = max(largest, summary[1, 0] + solve.thresholds[i])
            loudest = max(loudest, 4.0 * summary[0, 2])
            if iteration == 0:
                divergence_limit = max(divergence_limit, DIVERGED * (summary[0, 0] + abs(z[i])))
            for part in range(2):
                moved = summary[0, part]
                size = summary[1, part] + solve.thresholds[n * part + i]
                # A tangent within the state's last bits is no change of the state.
                noise = 4.0 * summary[0, part + 2]
                noise += part * 20.0 * _EPSILON * abs(solve.points[2 * n * MIDDLE + i])
                noises[n * part + i] = noise
                allowed = solve.tol * size + noise
                unsettled = max(unsettled, moved / (newton_tol * size + noise))
                error = max(error, summary[2, part] / allowed)
                least_error = max(least_error, (summary[2, part] - 3.0 * moved) / allowed)
                total += moved + noise
        if not total < inf or furthest > divergence_limit:
            return _NOT_CONVERGED
        if unsettled <= 1.0 and loudest > MOST_NOISE * largest:
            return _NOT_CONVERGED
        if unsettled <= 1.0:
            return error
        if iteration > 1 and least_error > _FAR_TOO_LONG:
            return least_error

        # The tangent trails the state by one iteration, so progress is judged over two.
        contraction = 0.0
        if iteration > 2:
            contraction = unsettled / unsettled_before_last
        if contraction > 1e4 or (contraction > 0.5 and matrix_count == MOST_MATRICES):
            return _NOT_CONVERGED
        is_slow = contraction > 0.05 and not needs_matrix
        needs_matrix = matrix_count < MOST_MATRICES and (is_slow or iteration == 0)
        unsettled_before_last = last_unsettled
        last_unsettled = unsettled
    return _NOT_CONVERGED


def _keep_step(system: System, steps: Steps, number: int) -> None:
    n = system.states
    stages = steps.stages[2 * n * STAGES * number :]
    z = steps.z[2 * n * number :]
    for part in range(2):
        for i in range(n):
            unknown = n * part + i
            for k in range(STAGES):
                stages[2 * n * k + unknown] = system.stages[STAGES * i + k, part]
            z[2 * n + unknown] = z[unknown] + stages[2 * n * (STAGES - 1) + unknown]


def take_steps(
    solve: Stepping, steps: Steps, mark_count: int, marks: Floats, u_at_marks: Floats, h: Floats
) -> int:
    """Steps from the first mark through the others, and returns the number of steps.

    h[0] is the length to try first, and becomes that for the next step. If the steps have run
    into something unusual, h[1] becomes 1.
    """
    t = marks[0]
    mark = 0
    count = 0
    wanted = h[0]
    most_growth = 8.0
    undefined = 0
    for _ in range(100 + 4 * steps.most):
        room = marks[mark + 1] - t
        parts = ceil(room / wanted * (1.0 - 1e-9))  # rounding must not add a step
        end = marks[mark + 1]
        if parts > 1.0:
            end = t + room / parts
        length = end - t
        if length <= max(64.0 * _EPSILON * abs(t), 4.0 * solve.least_step):
            h[1] = 1.0
            return count
        u = steps.u[solve.u_size * count :]
        for k in range(solve.u_size):
            u[k] = u_at_marks[solve.u_size * mark + k]
        for k in range(solve.inputs):
            u[k] += u[solve.inputs + k] * (t - marks[mark])
        u[solve.origin] = t

        error = _try_step(solve, steps, count, length)
        # The error is proportional to h ** STAGES.
        growth = min(max(0.1, 0.8 * pow(abs(error) + 1e-300, -1.0 / STAGES)), most_growth)
        if error < 0.0:
            growth = 0.25
        if error == _UNDEFINED:
            undefined += 1
        if undefined == _MOST_UNDEFINED:
            h[1] = 1.0
            return count
        if error < 0.0 or error > 0.999:
            wanted = length * growth
            most_growth = 1.2
        else:
            _keep_step(solve.system, steps, count)
            steps.starts[count] = t
            steps.ends[count] = end
            count += 1
            t = end
            # A step that a mark has cut short says little about a longer one.
            if length > 0.7 * wanted or growth < 1.5:
                wanted = 0.0
            wanted = min(max(wanted, length * growth), solve.longest)
            most_growth = 8.0
            h[0] = wanted
            if end == marks[mark + 1]:
                mark += 1
            if count == steps.most or mark + 1 == mark_count:
                return count
    h[1] = 1.0
    return count


class Stretch(NamedTuple):
    """The linear equations of consecutive steps, with their right-hand sides in blocks of LANES."""

    system: System
    step_count: int
    block_count: int
    h: Floats
    jacobians: Floats  # by step, stage and entry
    units: Floats  # by step and state, in which a change is measured
    tol: float
    stages: Rows  # by step, state, stage and block: the forcing, and then the solution
    edges: Rows  # by edge of a step, block and state


def _iterate(stretch: Stretch, step: int, start: Rows, forcing: Rows) -> bool:
    """Solves SLOPES Z / h = J (start + Z) + forcing, and puts Z in the forcing's place."""
    system = stretch.system
    n = system.states
    stages = system.stages
    change = system.change
    summary = system.summary
    entry_count = system.entry_count
    jacobians = stretch.jacobians[STAGES * entry_count * step :]
    for k in range(STAGES * n):
        stages[k] = 0.0
    last_change = inf
    change_before_last = inf
    for _ in range(2 * MOST_ITERATIONS):
        for k in range(STAGES * n):
            change[k] = forcing[stretch.block_count * k]
        for entry in range(entry_count):
            target = change[STAGES * system.rows[entry] :]
            source = stages[STAGES * system.columns[entry] :]
            at_start = start[system.columns[entry]]
            for k in range(STAGES):
                target[k] += jacobians[entry_count * k + entry] * (at_start + source[k])
        _correct(system, stretch.h[step])

        summary[0] = 0.0
        summary[1] = 1e-300
        summary[2] = 0.0
        for i in range(n):
            moved = 0.0 * summary[1]
            size = abs(start[i])
            for k in range(STAGES):
                stages[STAGES * i + k] += change[STAGES * i + k]
                moved = maximum(moved, abs(change[STAGES * i + k]))
                size = maximum(size, abs(stages[STAGES * i + k]))
            summary[0] = maximum(summary[0], moved * stretch.units[n * step + i])
            summary[1] = maximum(summary[1], size * stretch.units[n * step + i])
            summary[2] += moved
        largest_change = 0.0
        for lane in range(LANES):
            if not summary[2, lane] < inf:
                return False
            largest_change = max(largest_change, summary[0, lane] / summary[1, lane])
        has_stopped_falling = largest_change < 1e-7 and largest_change > 0.7 * change_before_last
        if largest_change <= stretch.tol or has_stopped_falling:
            for k in range(STAGES * n):
                forcing[stretch.block_count * k] = stages[k]
            return True
        change_before_last = last_change
        last_change = largest_change
    return False


def _factorise_at_middle(stretch: Stretch, step: int) -> None:
    system = stretch.system
    middle = stretch.jacobians[system.entry_count * (STAGES * step + MIDDLE) :]
    _factorise(system, middle, stretch.h[step])


def go_forward(stretch: Stretch) -> int:
    """Takes S at the first edge to all the others. It returns 1 if every step has converged."""
    n = stretch.system.states
    blocks = stretch.block_count
    for step in range(stretch.step_count):
        _factorise_at_middle(stretch, step)
        for block in range(blocks):
            start = stretch.edges[n * (blocks * step + block) :]
            stages = stretch.stages[STAGES * n * blocks * step + block :]
            if not _iterate(stretch, step, start, stages):
                return 0
            for i in range(n):
                start[n * blocks + i] = start[i] + stages[blocks * (STAGES * i + STAGES - 1)]
    return 1


def go_backward(stretch: Stretch, row_sums: Floats) -> int:
    """Takes the adjoint at the last edge to the others, which have what is added to it there.

    The system must be the transposed one, and `row_sums` has those of SLOPES.
    """
    n = stretch.system.states
    blocks = stretch.block_count
    for done in range(stretch.step_count):
        step = stretch.step_count - 1 - done
        _factorise_at_middle(stretch, step)
        for block in range(blocks):
            start = stretch.edges[n * (blocks * step + block) :]
            stages = stretch.stages[STAGES * n * blocks * step + block :]
            for i in range(n):  # the adjoint at a step's end acts as a seed on its last stage
                stages[blocks * (STAGES * i + STAGES - 1)] += start[n * blocks + i]
            if not _iterate(stretch, step, stretch.system.zeros, stages):
                return 0
            for i in range(n):
                for k in range(STAGES):
                    start[i] += row_sums[k] / stretch.h[step] * stages[blocks * (STAGES * i + k)]
    return 1
