"""Streams the calls in a log of past traffic, in any supported format, as `LogRecord`s."""

from tierwise.lab.logs.reader import LogReader
from tierwise.lab.logs.records import LogRecord, SkipCause

__all__ = ["LogReader", "LogRecord", "SkipCause"]
