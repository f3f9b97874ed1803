"""One attempt, from its claim until its outcome is recorded."""
