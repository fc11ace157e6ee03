"""Programs that a test starts, each in a session of its own, so that all that it started can be found and ended."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil

PRETUNE = [sys.executable, "-m", "pretune"]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Program:
    def __init__(self, command, log, **options):
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command)], stdout=output, stderr=errors, start_new_session=True, **options
            )

    @property
    def stderr(self):
        return self.log.read_text(errors="replace")

    @property
    def stdout(self):
        return self.log.with_suffix(".out").read_text()

    def family(self):
        """Those of its session, which outlive their parents there, and those that it moved to other sessions."""
        found = set()
        for each in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(each.pid) == self.process.pid:
                    found |= {each, *each.children(recursive=True)}
        return [each for each in found if _alive(each)]

    def names(self):
        found = []
        for each in self.family():
            with contextlib.suppress(psutil.Error):
                found += each.cmdline()[:1]
        return found

    def awaits(self, condition, seconds=180):
        def met():
            running = self.process.poll() is None
            value = condition()
            assert value or running, self.stderr
            return value

        until(met, seconds)
        return self

    def ends(self, *statuses, within=400, patience=30):
        """With one of these statuses, and leaving nothing behind."""
        assert self.process.wait(within) in statuses, (self.process.returncode, self.stderr)
        with contextlib.suppress(AssertionError):
            until(lambda: not self.family(), patience)
        assert self.names() == []
        return self

    def kill(self):
        while family := self.family():
            for each in family:
                with contextlib.suppress(psutil.Error):
                    each.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
