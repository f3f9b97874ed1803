"""What applications write: jobs, intents, policies, and the run that they are handed."""
