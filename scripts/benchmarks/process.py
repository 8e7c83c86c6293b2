"""Run child processes, and report their time, their memory and why they failed. Needs Linux."""

import json
import re
import select
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

Command = list[Any]


class Failure(Exception):
    """The reason why a tool has no results, short enough for a table cell."""


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def held_mib(pid: int) -> float:
    """Return the memory of a process tree, without file pages, which the kernel can reclaim."""
    kibibytes = 0
    for process in process_tree(pid):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes += sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
    return kibibytes / 1024


def kill_tree(child: subprocess.Popen) -> None:
    if child.poll() is None:
        for process in process_tree(child.pid):
            with suppress(psutil.Error):
                process.kill()
    child.wait()


def failure(log: IO[str], code: int | None) -> Failure:
    """Return the last error in a child's output, without this machine's paths."""
    if code is not None and code < 0:
        return Failure(f"killed by signal {-code}")
    log.seek(0)
    lines = log.read().strip().splitlines() or [f"exit {code}"]
    errors = [line for line in lines if re.match(r"[\w.]+(Error|Exception)\b", line)]
    line = re.sub(r"(?<!\w)/[\w./-]+/", "", (errors or lines)[-1])[:160]
    if missing := re.match(r"ModuleNotFoundError: No module named '(\w+)'", line):
        return Failure(f"not installed: {missing[1]}")
    return Failure(f"failed: {line}")


def measure(command: Command, timeout_seconds: float = float("inf")) -> tuple[float, float]:
    """Run a command, and return its seconds and the peak MiB of it and its children."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started, peak = time.perf_counter(), 0.0
        child = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        try:
            while child.poll() is None:
                if time.perf_counter() - started > timeout_seconds:
                    raise Failure(f"timed out after {timeout_seconds:.0f} s")
                peak = max(peak, held_mib(child.pid))
                time.sleep(0.03)
        finally:
            kill_tree(child)
        if child.returncode:
            raise failure(log, child.returncode)
        return time.perf_counter() - started, peak


def killed(command: Command, after_seconds: float) -> bool:
    """Run a command and kill it after this time. Return False if it had already finished."""
    words, nowhere = [str(word) for word in command], subprocess.DEVNULL
    try:
        subprocess.run(words, stdout=nowhere, stderr=nowhere, timeout=after_seconds, check=True)
    except subprocess.TimeoutExpired:
        return True
    return False


class Server:
    """A child that answers each line of JSON with another, and idles between its turns."""

    def __init__(self, command: Command, log: IO[str]) -> None:
        self._log, pipe = log, subprocess.PIPE
        words = [str(word) for word in command]
        self._child = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=log, bufsize=0)

    def ask(self, request: dict[str, Any], timeout_seconds: float) -> Any:
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
        if not select.select([self._child.stdout], [], [], timeout_seconds)[0]:
            self.close()
            raise Failure(f"timed out after {timeout_seconds:.0f} s")
        if not (line := self._child.stdout.readline()):
            self.close()
            raise failure(self._log, None)
        return json.loads(line)

    def close(self) -> None:
        kill_tree(self._child)
