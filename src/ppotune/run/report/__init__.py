"""What a run tells its user: the logs, the terminal and report.html."""
