import sys

import pytest

from tierwise.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run a command in this process, which avoids import time, and return its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TIERWISE_DATABASE", raising=False)
    # A logging handler would retain this test's captured stream.
    monkeypatch.setattr("tierwise.core.log.configure_logging", lambda level: None)

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tierwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == status, stdout + stderr
        return stdout if "--json" in arguments and not status else stdout + stderr

    return run_command
