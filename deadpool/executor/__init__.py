"""Enforces what jobs declare. Holds no policy and no SQL."""
