"""Writes a judgement as JUnit XML, with a test case for each row."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from odearena.base.terminal import printable
from odearena.gate.verdict import Judgement, RowVerdict

# Each of the suite's attributes counts the test cases that have that element.
_COUNTED_ELEMENTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(judgement: Judgement, fail_on: str) -> str:
    suite = Element("testsuite", name="odearena")
    properties = _add(suite, "properties")
    for difference in judgement.differences:
        change = f"{difference.base} → {difference.head}"
        _add(properties, "property", name=difference.name, value=change)
    for flag in judgement.added:
        _add(properties, "property", name="added flag", value=flag)
    for row in judgement.rows:
        _add_row(suite, row, fail_on)
    if not judgement.comparable:
        _add_error(suite, judgement.headline(fail_on))
    return _document(suite)


def junit_error(message: str) -> str:
    """The document for a comparison that reached no verdict."""
    suite = Element("testsuite", name="odearena")
    _add_error(suite, message)
    return _document(suite)


def _add_row(suite: Element, row: RowVerdict, fail_on: str) -> None:
    """An inconclusive row that passes becomes a skipped test, so that it shows."""
    row_key = row.row_key
    name = f"{row_key.backend} {row_key.measure} ({row_key.setting})"
    case = _add(suite, "testcase", classname=row_key.problem, name=name)
    if failures := row.failures(fail_on):
        _add(case, "failure", message="; ".join(map(str, failures)))
    elif row.inconclusive:
        _add(case, "skipped", message="; ".join(map(str, row.inconclusive)))
    output = _add(case, "system-out")
    output.text = "\n".join(_legal_in_xml(str(finding)) for finding in row.findings.values())


def _add_error(suite: Element, message: str) -> None:
    case = _add(suite, "testcase", classname="odearena", name="comparison")
    _add(case, "error", message=message)


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    legal = {name: _legal_in_xml(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, legal)


def _legal_in_xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", printable(text))


def _document(suite: Element) -> str:
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in _COUNTED_ELEMENTS.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
