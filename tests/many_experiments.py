"""Problems of several experiments whose answers have a closed form.

y' = −k y + c u(t) with u = level + slope t, from y0, and a dose adds F × its amount.
"""

import numpy as np
import pandas as pd

import odearena

STEP = 1e-30
GUESS = {"k": 0.7, "c": 0.4, "F": 0.8}


def rows(kind, count):
    """Of the kinds "aligned" (with gaps and replicates), "shifted" and "uneven"."""
    rng, tables = np.random.default_rng(0), []
    for number in range(count):
        t, doses = np.linspace(0, 3, 7), {0.0: 1.0 + number, 1.5: 0.5}
        if kind == "shifted":
            t, doses = 1 + number + t * (1 + number / 5), {1.0 + number: 2.0}
        if kind == "uneven":
            t = np.sort(np.append([0, 2 + number / 3], rng.uniform(0, 2, 3 + 2 * (number % 3))))
            doses = dict(zip(t[: 2 * (number % 3) : 2], (1.0, 0.3), strict=False))
        table = pd.DataFrame({"id": f"e{number}", "t": t, "y": rng.uniform(1, 2, len(t))})
        table["u"] = 1 + number / 4 + (t - t[0]) * (number % 2) / 2
        table["dose"], table["y0"] = table["t"].map(doses), 1 + number / 2
        if kind == "aligned" and number % 3 == 1:
            table = pd.concat([table.drop(index=2), table.loc[[4]].assign(y=0.5)]).sort_values("t")
        table.loc[table.index[1], "y"] = np.nan if number == 2 else 1.5
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def problem(kind, count=3, each=()):
    parameters = {name: {"guess": x, "each": name in each} for name, x in GUESS.items()}
    definition = {
        "parameters": parameters | {"y0": {"column": "y0"}},
        "inputs": {"u": {"column": "u", "hold": "linear"}},
        "states": {"y": {"initial": "y0", "rate": "-k*y + c*u"}},
        "events": {"dose": {"column": "dose", "set": {"y": "y + F*dose"}}},
        "data": {"time": "t", "group": "id"},
        "observe": {"y": "y"},
    }
    return odearena.load(definition, rows(kind, count), name=kind)


def outputs(table, k, c, F):
    t, (u0, *_, u1) = table["t"].to_numpy() - table["t"].iloc[0], table["u"]
    slope = (u1 - u0) / t[-1]
    steady = c * ((u0 + slope * t) / k - slope / k**2)
    y = steady + (table["y0"].iloc[0] - steady[0]) * np.exp(-k * t)
    for when, amount in zip(t, table["dose"].fillna(0), strict=True):
        y = y + np.where(t > when, F * amount * np.exp(-k * (t - when)), 0)
    return y


def exact(made):
    """The outputs at the readings, the loss, and its gradient by a complex step."""
    whole = rows(made.name, len(made.experiments))

    def at_readings(p):
        pairs = zip(whole.groupby("id", sort=False), made.experiments, strict=True)
        found = np.concatenate([outputs(table, *each.own(p)) for (_, table), each in pairs])
        return found[whole["y"].notna()]

    def loss(p):
        return np.mean((at_readings(p) - whole["y"].dropna().to_numpy()) ** 2)

    p = made.guess
    gradient = [loss(p + 1j * STEP * direction).imag / STEP for direction in np.eye(len(p))]
    return at_readings(p), loss(p), np.array(gradient)
