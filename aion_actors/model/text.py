"""Keeping users' text harmless in a log line or on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` with line breaks and terminal controls spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
