"""What the command line and the dashboard share."""
