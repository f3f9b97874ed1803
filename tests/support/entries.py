"""Where the tests' processes begin. This imports no test tool, which would slow each one's start."""

import logging
import os
import runpy
import sys
from datetime import timedelta

from deadpool import Deadpool


def work(url, jobs, prelude, call, options):
    from tests.support import jobs as known

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    exec(prelude, vars(known))
    for name in options.keys() & {"lease", "poll", "shutdown_timeout"}:
        options[name] = timedelta(seconds=options[name])
    pool = Deadpool(url, eval(f"[{jobs}]", vars(known)), **options)
    getattr(known, call)(pool) if hasattr(known, call) else getattr(pool, call)()


def module(name, *arguments):
    """As `python -m` would."""
    sys.argv[1:], sys.path[0] = arguments, os.getcwd()
    runpy.run_module(name, run_name="__main__", alter_sys=True)
