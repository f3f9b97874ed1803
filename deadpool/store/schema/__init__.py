"""Deadpool's own tables, and checks on the application's."""
