"""A job's rows, and what a worker does to them."""
