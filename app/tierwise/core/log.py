"""Structured logs on standard error: JSON, or plain lines on a terminal. They contain no user text.

This is the standard library's logging, since structlog's imports take a tenth of the proxy's
memory and start-up.
"""

import json
import logging
import sys
from datetime import UTC, datetime
from functools import partial

_logger = logging.getLogger("tierwise")


def _write_record(level: int, with_traceback: bool, event: str, /, **fields: object) -> None:
    _logger.log(level, event, exc_info=with_traceback, extra={"fields": fields})


debug = partial(_write_record, logging.DEBUG, False)
info = partial(_write_record, logging.INFO, False)
warning = partial(_write_record, logging.WARNING, False)
error = partial(_write_record, logging.ERROR, False)
exception = partial(_write_record, logging.ERROR, True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        base_fields = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        fields = getattr(record, "fields", {})
        traceback_fields = (
            {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        )
        if not sys.stderr.isatty():
            return json.dumps(base_fields | fields | traceback_fields, default=str)
        line = " ".join(
            [*base_fields.values(), *(f"{name}={value!r}" for name, value in fields.items())]
        )
        return "\n".join([line, *traceback_fields.values()])


def configure_logging(level: str) -> None:
    """Set the log level, and apply the same format to libraries' warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _logger.setLevel(level.upper())
