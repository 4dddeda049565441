"""Reward functions and reward models, and their weighted sum."""
