"""Enforces what jobs declare. It holds no SQL, and decides nothing that a job could."""
