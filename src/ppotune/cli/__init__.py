"""The `ppotune` command."""
