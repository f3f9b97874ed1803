"""What the fork server imports, once for all the tests' processes."""

import gc

import psycopg  # noqa: F401
import pymysql  # noqa: F401

import deadpool.cli  # noqa: F401

gc.freeze()  # Or each process's first full collection would walk, and so copy, all of that.
