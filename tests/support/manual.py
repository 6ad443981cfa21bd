"""Compares what a command printed with what a page of the manual shows."""

import re

DECIMAL = r"\d+\.\d+(?:e[-+]\d+)?"


def assert_shows(printed, shown):
    remaining = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown.splitlines():
        if (line := " ".join(line.split())) not in ("", "..."):
            pieces = (DECIMAL.join(map(re.escape, re.split(DECIMAL, piece))) for piece in line.split("..."))
            pattern = re.compile(".*".join(pieces))
            assert any(map(pattern.fullmatch, remaining)), f"{line!r} is not in its place in:\n{printed}"
