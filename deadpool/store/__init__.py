"""All SQL: the tables, the claim, the guard, the ledger and the limits."""
