"""Engines, connections, transactions and the clock."""
