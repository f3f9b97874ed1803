"""Specs and claims for the rules' tests."""

from dataclasses import replace

from deadpool.model.claim import Claim
from deadpool.model.spec import Spec
from tests.support.scripted import Scripted
from tests.support.waiting import START


def spec(job=None, **policy):
    return Spec((job or Scripted()).using(**policy))


def claim(**fields):
    return replace(Claim("Scripted", 1, 1, "worker/1", 1, 0, START, START, due_at=START), **fields)
