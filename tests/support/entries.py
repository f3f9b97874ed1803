"""Where the tests' processes begin. This imports no test tool, which would slow each one's start."""

import logging
import os
import runpy
import sys
from datetime import timedelta

from deadpool import Deadpool


def work(url, jobs, prepare, call, options):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for function in prepare:
        function()
    for name in options.keys() & {"lease", "poll", "shutdown_timeout"}:
        options[name] = timedelta(seconds=options[name])
    call(Deadpool(url, jobs, **options))


def module(name, *arguments):
    """As `python -m` would."""
    sys.argv[1:], sys.path[0] = arguments, os.getcwd()
    runpy.run_module(name, run_name="__main__", alter_sys=True)
