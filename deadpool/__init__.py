"""Domain-first jobs for Python."""
