import json
import signal
import sys
import warnings
from dataclasses import dataclass

import pytest

from barstore.cli.app import main


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def facts(self):
        return json.loads(self.stdout)

    @property
    def rows(self):
        """The text of the summary's lines, by row label."""
        return {line[:12].strip(): line[13:] for line in self.stdout.splitlines()}


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process, and check its exit code."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(*words, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["barstore", *map(str, words)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.exit_code == exit_code, result
        return result

    return run
