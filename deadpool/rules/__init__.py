"""Decisions, as pure functions of a job's policy and of what has happened. They have no threads, clock or SQL."""
