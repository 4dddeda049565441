"""What judges a response: reward functions and reward models."""
