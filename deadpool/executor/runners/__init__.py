"""What attempts run on: threads, tasks and child processes."""
