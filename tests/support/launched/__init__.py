"""What the processes of a launch run. `main.py` is the script."""
