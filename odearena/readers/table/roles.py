"""The usual names of a dosing table's columns, and the spellings and units that they come with."""

import re
from collections.abc import Mapping

CENSORED = ("CENS", "CENSORED", "CENSORING", "BLQ", "BQL", "BLOQ")
STRUCK = ("C", "IGNORE", "EXCL", "EXCLUDE", "EXCLUDED", "OMIT")
LAGS = ("LAG", "TLAG", "ALAG", *(f"ALAG{k}" for k in range(1, 10)))
OF_READINGS = ("DVID", "YTYPE", "CMT")  # which say what is read
OF_DOSES = ("CMT", "ADM", "ID")  # which say where a dose goes
NUMBERS = ("ADDL", "II", "RATE", "DUR", "TINF")
FLAGS = ("MDV", "SS", *CENSORED, *STRUCK, *LAGS)
ROLES = ("AMT", "EVID", "DATE", *NUMBERS, *FLAGS, *OF_READINGS, *OF_DOSES)

TIME_UNITS = {
    **dict.fromkeys(("S", "SEC", "SECONDS"), "s"),
    **dict.fromkeys(("MIN", "MINS", "MINUTES"), "min"),
    **dict.fromkeys(("H", "HR", "HRS", "HOUR", "HOURS"), "h"),
    **dict.fromkeys(("D", "DAY", "DAYS"), "d"),
    **dict.fromkeys(("WK", "WEEK", "WEEKS"), "wk"),
}
AMOUNT_UNITS = {
    **{unit.upper(): unit for unit in ("kg", "g", "mg", "ng", "l", "ml", "IU")},
    **{unit.upper(): unit for unit in ("mol", "mmol", "nmol")},
    **dict.fromkeys(("UG", "MCG", "µG".upper()), "µg"),
    **dict.fromkeys(("UMOL", "µMOL".upper()), "µmol"),
}

# Without spaces. The long ones are mostly Monolix's names for its types of column.
_SPELLINGS = {
    "ADDL": "ADDITIONALDOSES?",
    "II": "(INTERDOSE|DOSE|DOSING)INTERVAL",
    "RATE": "INF(USION)?RATE",
    "DUR": "(INF(USION)?)?DUR(ATION)?|INFUSIONTIME",
    "SS": "STEADYSTATE",
    "EVID": "EVENTID",
    "MDV": "IGNOREDOBSERVATION",
    "IGNORE": "IGNOREDLINE",
    "CMT": "COMPARTMENT",
    "ADM": "ADMID|ADMINISTRATIONID",
    "DVID": "OBSID|OBSERVATIONID",
    "ID": "(U?SUBJ|SUBJECT|PATIENT|ANIMAL)(ID)?",
    "DATE": "DAT[123]|DAY",
    **{name: f"{name}(FL|FN|FLAG)" for name in (*CENSORED, "EXCL", "EXCLUDE", "OMIT")},
}


def usual_name(heading: str) -> str:
    """The heading in capitals and without its unit, or the usual name that it stands for."""
    words = _words(re.sub(r"[(\[].*", "", heading))
    while len(words) > 1 and words[-1] in (*TIME_UNITS, *AMOUNT_UNITS, "PER"):
        words.pop()
    name = "".join(words)
    return next((role for role, other in _SPELLINGS.items() if re.fullmatch(other, name)), name)


def units_in(text: str, known: Mapping[str, str]) -> set[str]:
    return {known[word] for word in _words(text) if word in known}


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.upper())
