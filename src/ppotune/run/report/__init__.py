"""What a run shows its user: the terminal's output, report.html and comparisons of runs."""
