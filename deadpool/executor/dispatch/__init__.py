"""The dispatcher's thread: poll, recover, plan and claim."""
