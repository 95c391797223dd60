"""Follows each tutorial in an empty folder, and writes its real output and pictures into it.

A block with `title="FILE"` is saved as that file, or is applied to it if it is a diff. A block of
`sh` is run, and must end with its `status`. A block of `text` gets the output of the one before,
`from` one matching line `until` another. A picture's title names the file that it shows.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from itertools import dropwhile, takewhile
from pathlib import Path

from PIL import Image

PAGES = sorted((Path(__file__).parents[1] / "docs" / "tutorials").glob("*.md"))
BLOCK = re.compile(r"^```(?P<kind>\w+)(?P<about>.*)\n(?P<body>(?s:.*?))^```$", re.M)
PICTURE = re.compile(r'!\[.*?\]\((?P<shown>\S+) "(?P<made>.*?)"\)')
WIDTH = 110
AUTHOR = {
    f"GIT_{role}_{what}": value
    for role in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "tutorial"), ("EMAIL", "tutorial@example.invalid"))
}

Shell = Callable[[str, Path], "subprocess.CompletedProcess[str]"]


def shell(line: str, folder: Path) -> "subprocess.CompletedProcess[str]":
    """With this Python's environment active."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | AUTHOR | {"PATH": path}
    return subprocess.run(
        line, shell=True, cwd=folder, env=env, capture_output=True, text=True, check=False
    )


def follow(page: Path, folder: Path, run: Shell = shell) -> str:
    """Gives the page with the output that came."""
    output = ""

    def take(block: re.Match[str]) -> str:
        nonlocal output
        kind, body = block["kind"], block["body"]
        about = dict(word.split("=", 1) for word in shlex.split(block["about"]))
        if "title" in about:
            file = folder / about["title"]
            file.parent.mkdir(exist_ok=True)
            file.write_text(patched(file, body) if kind == "diff" else body, encoding="utf-8")
        elif kind == "sh":
            for line in body.splitlines():
                done = run(line, folder)
                if done.returncode != int(about.get("status", 0)):
                    raise RuntimeError(f"{line}: {done.returncode}\n{done.stdout}{done.stderr}")
                notes = re.findall(r"^odearena: note: .*\n", done.stderr, re.M)
                output = "".join(notes) + done.stdout
        elif kind == "text":
            return f"```text{block['about']}\n{excerpt(output, about)}\n```"
        return block[0]

    return BLOCK.sub(take, page.read_text(encoding="utf-8"))


def patched(file: Path, diff: str) -> str:
    lines, text = diff.splitlines(), file.read_text(encoding="utf-8")
    old, new = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != other) for other in "+-")
    if text.count(old) != 1:
        raise RuntimeError(f"{file.name} should have these lines once:\n{old}")
    return text.replace(old, new)


def excerpt(output: str, about: dict[str, str]) -> str:
    lines = dropwhile(lambda x: not re.search(about.get("from", ""), x), output.splitlines())
    kept = takewhile(lambda x: not re.search(about.get("until", "(?!)"), x), lines)
    if not (text := "\n".join(map(wrapped, kept)).strip("\n")):
        raise RuntimeError(f"there is no output for {about}:\n{output}")
    return text


def wrapped(line: str) -> str:
    """Sentences are wrapped as in a terminal, and the rows of tables are left whole."""
    label = re.match(r"  [^:]+: +", line := line.rstrip())
    if not label and re.search(r"\S  +\S|──", line):
        return line
    indent = " " * (label.end() if label and label.end() < WIDTH / 3 else 2 * (line[:1] == " "))
    return textwrap.fill(line, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def take_picture(made: Path, shown: Path) -> None:
    if made.suffix != ".html":
        shutil.copy(made, shown)
        return
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,900"]
    command = ["chromium", *flags, f"--screenshot={shown}", made.as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    Image.open(shown).convert("RGB").quantize(dither=Image.Dither.NONE).save(shown)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    for page in map(Path.absolute, parser.parse_args().pages):
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            text = follow(page, Path(scratch))
            print(f"{page.name}: its commands took {time.monotonic() - began:.0f} s")
            page.write_text(text, encoding="utf-8")
            for picture in PICTURE.finditer(text):
                take_picture(Path(scratch, picture["made"]), page.parent / picture["shown"])
