"""Logs, events and traces."""
