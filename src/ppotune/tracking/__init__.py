"""What leaves the machine during training: experiment trackers and pushes to the Hub."""
