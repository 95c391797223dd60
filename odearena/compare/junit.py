"""A judgement as JUnit XML: a test case for each row."""

import re
from xml.etree import ElementTree

from odearena.compare.verdict import Judgement
from odearena.report.formats.terminal import printable

_TALLIES = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(judgement: Judgement, fail_on: str) -> str:
    """An inconclusive row that passes is skipped, so that it shows."""
    suite = ElementTree.Element("testsuite", name="odearena")
    properties = ElementTree.SubElement(suite, "properties")
    for each in judgement.differences:
        _add(properties, "property", name=each.name, value=f"{each.base} → {each.head}")
    for row in judgement.rows:
        asked = row.question
        name = f"{asked.backend} {asked.measure} ({asked.setting})"
        case = _add(suite, "testcase", classname=asked.problem, name=name)
        if failures := row.failures(fail_on):
            _add(case, "failure", message="; ".join(map(str, failures)))
        elif row.doubts:
            _add(case, "skipped", message="; ".join(map(str, row.doubts)))
        lines = (_legal(str(each)) for each in row.findings.values())
        _add(case, "system-out").text = "\n".join(lines)
    if not judgement.comparable:
        _add_error(suite, judgement.headline(fail_on))
    return _document(suite)


def junit_error(message: str) -> str:
    suite = ElementTree.Element("testsuite", name="odearena")
    _add_error(suite, message)
    return _document(suite)


def _add_error(suite: ElementTree.Element, message: str) -> None:
    _add(_add(suite, "testcase", classname="odearena", name="comparison"), "error", message=message)


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {k: _legal(v) for k, v in attributes.items()})


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", printable(text))


def _document(suite: ElementTree.Element) -> str:
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in _TALLIES.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
