"""Ordinary ways to write a rate. Each `rate(t, y, p)` has four states and three parameters."""

import dataclasses
import functools
import math
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict, deque, namedtuple
from math import cos, exp, pi
from types import SimpleNamespace

import numpy as np
import scipy.linalg
from numpy import array, zeros
from numpy.linalg import inv
from scipy import fftpack, integrate, interpolate, ndimage, signal, sparse
from scipy.special import erf, expit

RATES = {}

A = np.array([[0, 1, 0, 0], [-2, 0, 1, 0], [0, 0, 0, 1], [1, 0, -2, 0]])
LAPLACIAN = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (4, 4), format="csr")
TIMES = np.array([0.0, 0.4, 1.0, 1.3, 2.0, 3.0])
VALUES = np.array([0.0, 1.0, 0.5, 2.0, -1.0, 0.3])
BUFFER = np.zeros(4)
PADDED = np.zeros(6)
INTERIOR = PADDED[1:-1]
SETTINGS = OrderedDict(gain=2.0, shape=math.tanh, offsets=[0.1, 0.2, 0.3, 0.4])
DOSES = [1.0, 0.0, 3.0, 2.0]
HISTORY = deque()
CALLS = 0


def rate(function):
    RATES[function.__name__] = function
    return function


@rate
def unpacked_into_a_tuple(t, y, p):
    s, e, i, r = y
    beta, sigma, gamma = p
    return -beta * s * i, beta * s * i - sigma * e, sigma * e - gamma * i, gamma * i - 0 * r


@rate
def list_of_zeros(t, y, p):
    dydt = [0] * len(y)
    for i in range(1, len(y)):
        dydt[i] = p[0] * (y[i - 1] - y[i])
    return dydt


@rate
def comprehension(t, y, p):
    return np.array([sum(math.sin(other - own) for other in y) * p[0] for own in y])


@rate
def names_bound_early(t, y, p):
    change = zeros(4)
    change[::2] = array([cos(pi * t), exp(-y[0])]) * p[:2]
    return change


@rate
def imports_inside(t, y, p):
    import math as m

    from numpy import asarray

    return asarray([m.sqrt(1 + y[0] ** 2), m.atan2(y[1], 2), m.pow(2, p[0]), m.log(3 + cos(t), 2)])


@rate
def function_as_a_default(t, y, p, shape=math.sin):
    return list(map(shape, y * p[0]))


@rate
def dict_of_settings(t, y, p):
    pairs = zip(y, SETTINGS["offsets"], strict=True)
    return [SETTINGS["gain"] * SETTINGS["shape"](x) + b for x, b in pairs]


@rate
def asarray_of_the_state(t, y, p):
    y = np.asarray(y, dtype=float)
    return -np.atleast_1d(p[0]) * y.astype(float) + np.float64(t)


@rate
def floats_of_entries(t, y, p):
    x, v, a, b = map(float, y)
    return [v, -float(p[0]) * x, y[2].item() * b, a if isinstance(t, float) else 0]


@rate
def accumulated_in_place(t, y, p):
    change = np.zeros(4)
    alias = change
    change += p[0] * y
    change[1:] -= y[:-1]
    return alias


@rate
def empty_then_filled(t, y, p):
    change = np.empty(y.shape)
    change[:2], change[2:] = y[2:], -p[:2] * y[:2]
    return change


@rate
def matrix_filled_by_entries(t, y, p):
    matrix = -np.eye(4) * 2
    matrix[0, 1] = p[0]
    matrix[2][3] = math.cos(y[0])
    return matrix.dot(y)


@rate
def copy_of_a_global_matrix(t, y, p):
    matrix = A.astype(float)
    matrix[1, 0] *= p[0]
    np.fill_diagonal(matrix, -p[1])
    return matrix @ y


@rate
def global_buffer(t, y, p):
    BUFFER[0] = y[1]
    BUFFER[1:] = -p * y[:3]
    return BUFFER


@rate
def view_of_a_global_buffer(t, y, p):
    INTERIOR[:] = y
    PADDED[0] = math.sin(t)
    return p[0] * (PADDED[2:] - 2 * INTERIOR + PADDED[:-2])


def _with_a_buffer():
    out = np.empty(4)

    def closure_buffer(t, y, p):
        np.multiply(y, -p[0], out)
        if t > 1:
            out[0] += 1
        return out

    return closure_buffer


rate(_with_a_buffer())


@rate
def counted_and_logged(t, y, p):
    global CALLS
    CALLS += 1
    HISTORY.append((t, f"{y[0]:.3f}"))
    return -p[0] * y


@rate
def grid_with_roll(t, y, p):
    u = y.reshape(2, 2)
    return (p[0] * (np.roll(u, 1, axis=0) + np.roll(u, -1, axis=1) - 2 * u) + u**3).flatten()


@rate
def ghost_cells(t, y, p):
    return p[0] * np.diff(np.r_[t, y, 0], 2) - np.gradient(np.pad(y, 1, mode="edge"), 0.5)[1:-1]


@rate
def split_and_joined(t, y, p):
    position, speed = np.split(y, 2)
    return np.concatenate((speed, -p[0] * position / np.linalg.norm(position) ** 3))


@rate
def pairs_of_bodies(t, y, p):
    points = y.reshape(2, 2)
    gaps = points[:, np.newaxis] - points[None]
    distances = np.sqrt((gaps**2).sum(axis=-1) + p[0] ** 2)
    np.fill_diagonal(distances, 1)
    return np.sum(gaps / distances[..., None] ** 3, axis=1).ravel()


@rate
def sparse_matrix(t, y, p):
    return p[0] * (LAPLACIAN @ y) + LAPLACIAN.dot(y**2) + (2 * LAPLACIAN.T) * y + y @ LAPLACIAN


@rate
def sparse_matrix_times_a_parameter(t, y, p):
    return p[0] * LAPLACIAN @ y + sparse.eye_array(4, k=1) @ y


@rate
def mass_matrix(t, y, p):
    mass = np.array([[2 + cos(y[1]), p[0] / 9], [p[0] / 9, 1]])
    return np.append(y[2:], inv(mass).dot([-y[0], 1]) + scipy.linalg.solve(mass, y[:2]))


@rate
def large_mass_matrix(t, y, p):
    mass = np.zeros((4, 4))
    for i in range(4):
        mass[i, 3 - i] = 3 + math.sin(y[i])
    return np.linalg.solve(mass + np.diag([0, 0, 0, p[0]]), y)


@rate
def factorised_matrix(t, y, p):
    factors = scipy.linalg.lu_factor(A + np.eye(4))
    return scipy.linalg.lu_solve(factors, p[0] * y) + sparse.linalg.spsolve(LAPLACIAN, y)


@rate
def filters_on_a_grid(t, y, p):
    u = y.reshape(2, 2)
    stencil = np.array([[0, 1, 0], [2, -4, 1], [0, 3, 0]])
    spread = signal.convolve2d(u, stencil, mode="same", boundary="wrap")
    return np.ravel(p[0] * ndimage.laplace(u, mode="constant", cval=1) + spread)


@rate
def spectral_derivative(t, y, p):
    return -y * fftpack.diff(y, period=3) + integrate.simpson(y**2, dx=0.1)


@rate
def loop_over_arange(t, y, p):
    gains = {0: 1.0, 1: p[0], 2: p[1], 3: 0.5}
    change = np.zeros(4)
    for i in np.arange(4):
        change[i] = gains[i] * (y[(i + 1) % 4] - sum(y[i : i + 2])) + DOSES[i]
    return change[change.size - 1 - A[0].argsort()]


@rate
def mass_action(t, y, p):
    orders = np.array([[1, 1, 0, 0], [0, 2, 0, 0], [0, 0, 1, 1]])
    return A[:, :3] @ (p * np.prod(y**orders, axis=1))


@rate
def edges_of_a_network(t, y, p):
    source, target = np.array([0, 0, 2]), np.array([1, 3, 3])
    change = np.zeros_like(y)
    np.add.at(change, target, p * (y[source] - y[target]))
    return change


@rate
def special_functions(t, y, p):
    return [expit(y[0]), erf(p[0] * y[1]), math.erf(y[2]), np.hypot(y[3], np.deg2rad(30))]


@rate
def elif_on_time(t, y, p):
    if t < 0.5:
        push = 0
    elif 0.5 <= t < 1.5:
        push = p[0] * (t - 0.5)
    elif t >= 1.5:
        push = p[0]
    return push - y


@rate
def separate_ifs_that_cover_all_times(t, y, p):
    if t <= 1:
        push = 1
    if t > 1 and t < 2:
        push = p[0]
    if t >= 2:
        push = y[0]
    return push - y


@rate
def early_return_and_or(t, y, p):
    if y[0] < 0 or not y[1] < 1:
        return np.zeros(4)
    return -p[0] * y


@rate
def state_changed_in_a_branch(t, y, p):
    if y[0] < 0:
        y[0] = 0
    return -p[0] * y


@rate
def schedule_in_a_loop(t, y, p):
    level = 0
    for start in np.linspace(0, 3, 20):
        if t >= start:
            level = math.sin(9 * start)
    return level - p[0] * y


@rate
def guards(t, y, p):
    assert np.all(np.isfinite(y)) and len(y) == 4
    if t > 1e6:
        raise ValueError(f"the time {t:.1f} is too late")
    if np.any(np.abs(y) > 1e6):
        sys.exit("it has blown up")
    return -p[0] * y


@rate
def builtin_extremes(t, y, p):
    return [min(y), max(0, min(1, y[1] * p[0])), max(abs(x) for x in y), min(t, math.inf)]


@rate
def masks(t, y, p):
    change = np.zeros(4)
    is_high = y > 0.5
    change[is_high] = -p[0] * np.sqrt(y[is_high] - 0.5)
    change[~is_high] += 1
    change[y < -1] = 0
    middle = np.where(abs(y) < 0.2)[0]
    change[middle] = np.power(np.array(y, order="C"), 2, dtype=float)[middle]
    return change


@rate
def steps(t, y, p):
    ramp = np.piecewise(t, [t < 1, t >= 1], [lambda x: np.sin(x), 2.0])
    return [np.heaviside(t - 1, 0.5), ramp, np.select([y[0] > 1, y[0] > 0], p[:2]), np.sign(y[1])]


@rate
def periodic_forcing(t, y, p):
    daily = p[0] if t % 1 < 0.4 else 0
    return [daily, math.floor(t) * y[0], int(t) % 2, (y[1] + pi) % (2 * pi) - pi]


@rate
def waves(t, y, p):
    return [signal.square(5 * t, 0.3), signal.sawtooth(5 * t, 0.5), round(t), math.fmod(y[0], 0.7)]


@rate
def table_by_index(t, y, p):
    held = VALUES[np.searchsorted(TIMES, t, side="right") - 1]
    return [held, DOSES[min(int(abs(t)), 3)], VALUES[int(abs(t) // 0.7) % 6], y[np.argmax(p)]]


INTERPOLANTS = {
    **{
        kind: interpolate.interp1d(TIMES, VALUES, kind, bounds_error=False, fill_value=(1, 2))
        for kind in ("linear", "previous", "next", "nearest", "zero", "quadratic", "cubic")
    },
    "extrapolated": interpolate.interp1d(TIMES, VALUES, fill_value="extrapolate"),
    "cubic_spline": interpolate.CubicSpline(TIMES, VALUES),
    "periodic": interpolate.CubicSpline(TIMES, [0, 1, 3, 2, 1, 0], bc_type="periodic"),
    "pchip": interpolate.PchipInterpolator(TIMES, VALUES),
    "slope": interpolate.CubicSpline(TIMES, VALUES).derivative(),
    "b_spline": interpolate.make_interp_spline(TIMES, VALUES),
    "smoothing": interpolate.UnivariateSpline(TIMES, VALUES, s=0.1, ext=3),
    "splev": functools.partial(interpolate.splev, tck=interpolate.splrep(TIMES, VALUES)),
    "poly1d": np.poly1d([1, 0, -2]),
    "fitted_polynomial": np.polynomial.Polynomial.fit(TIMES, VALUES, 3),
    "vectorised": np.vectorize(lambda x: math.sin(x) if x > 1 else 0.0),
}


def _with_interpolant(table):
    return lambda t, y, p: table(t - p[0]) - table(y)


RATES |= {f"table_{name}": _with_interpolant(table) for name, table in INTERPOLANTS.items()}


@rate
def interpolant_made_inside(t, y, p):
    table = np.outer([1, 2, 3, 4], VALUES)
    straight = interpolate.interp1d(TIMES, table, fill_value="extrapolate")
    return straight(t) - p[0] * y * interpolate.CubicSpline(TIMES, table.T)(t, 1)


class Machine(ABC):
    scale = staticmethod(math.cos)

    def __init__(self):
        self.out = np.zeros(4)
        self.calls = 0

    @abstractmethod
    def force(self, t):
        return math.sin(t)

    def __call__(self, t, y, p):
        self.calls += 1
        self.out[:] = self.force(t) - p[0] * y
        return self.out


class Motor(Machine):
    @property
    def gain(self):
        return max(self.limit, 2)

    @functools.cached_property
    def limit(self):
        return 3

    def force(self, t):
        return self.gain * super().force(t) + self.scale(t)


@dataclasses.dataclass(frozen=True, slots=True)
class Spring:
    stiffness: float

    def force(self, x):
        return -self.stiffness * math.tanh(x)


class Rates(namedtuple("Rates", "birth death")):
    def net(self, x):
        return self.birth * math.exp(-x) - self.death


SPRING = Spring(2.0)
WORLD = SimpleNamespace(rates=Rates(1.0, 0.5), matrix=A)
RATES["callable_object"] = Motor()
RATES["bound_method"] = Motor().__call__


@rate
def objects_of_parameters(t, y, p):
    forces = [SPRING.force(y[0]), Spring(p[0]).force(y[1]), WORLD.rates.net(y[2]), 0]
    return WORLD.matrix.dot(y) + np.array(forces) + Rates(*p[:2]).net(t)


def _with_constants(t, y, p, *, matrix):
    return matrix.dot(y) * math.fsum(x for x in p)


RATES["partial_function"] = functools.partial(_with_constants, matrix=A)


def _decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return np.array(function(*args, **kwargs))

    return wrapper


@rate
@_decorated
def decorated(t, y, p):
    return [math.sin(x) * p[0] for x in y]


# These have a branch for each of many entries.
def _many(y):
    return np.outer(np.linspace(-1, 1.1, 10), y).ravel()


def _folded(entries):
    return np.reshape(entries, (10, 4)).sum(0)


@rate
def many_maxima(t, y, p):
    return _folded([max(x, p[0] - 1) for x in _many(y)])


@rate
def many_conditional_expressions(t, y, p):
    return _folded([p[0] * x if x > 0.1 and t < 2 else 0 for x in _many(y)])


@rate
def many_ifs_that_assign(t, y, p):
    change = np.zeros(40)
    total = 0
    for i, x in enumerate(_many(y)):
        if x > 0.5:
            flow = p[0] * math.sqrt(x - 0.5)
            change[i] = -flow
        elif x < -0.5 or t > 2:
            flow = p[1]
            if i > 0:
                change[i - 1] += x
        else:
            flow = 0
        total += flow
    return _folded(change) + total


@rate
def many_ifs_that_append(t, y, p):
    change = []
    for x in _many(y):
        if x > 0.2:
            change.append(p[0] * x)
        else:
            change.append(-1)
    return _folded(change)


@rate
def many_entries_skipped(t, y, p):
    change = np.zeros(40)
    for i, x in enumerate(_many(y)):
        if x <= 0:
            continue
        change[i] = p[0] * math.log(x)
    return _folded(change)


@rate
def branches_that_set_the_length_of_a_loop(t, y, p):
    change = -y
    for x in _many(y)[:6]:
        count = 2 if x > 0.1 else 1
        for k in range(count):
            change[k] += x
    return change


def _gate(x, slope):
    """A helper with early returns."""
    if x < -0.3:
        return 0, 1
    x = slope * x
    if x > 1e6:
        raise ValueError("out of range")
    return math.sin(x), x


@rate
def many_calls_of_a_helper(t, y, p):
    return _folded([math.prod(_gate(x, p[0])) for x in _many(y)])
