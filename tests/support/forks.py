"""Real processes that start quickly. Importing SQLAlchemy takes about a second, so they fork from a server that has."""

import faulthandler
import multiprocessing
import os

import psutil

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


class Fork:
    """Calls a function in a new process, with this one's folder and environment. It is used as a Popen is."""

    def __init__(self, function, *arguments, log, errors=None, environment=None):
        self.log, outputs = log, (log, errors or log)
        for path in outputs:
            path.write_text("")
        variables = os.environ | (environment or {})
        self._process = CONTEXT.Process(target=_run, args=(function, arguments, outputs, variables))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"it is still running:\n{self.log.read_text()[-3000:]}"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def state_of(pid):
    """One of psutil's statuses. A process that no longer exists is dead."""
    try:
        return psutil.Process(int(pid)).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def _run(function, arguments, outputs, variables):
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    faulthandler.enable()
    function(*arguments)
