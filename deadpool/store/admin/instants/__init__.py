"""An operator's requests about recurring rows, and about the records of their instants."""
