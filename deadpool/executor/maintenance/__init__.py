"""The background work that keeps a worker alive and honest."""
