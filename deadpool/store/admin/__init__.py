"""An application's and an operator's requests."""
