"""The step-wise trainer and its stages."""
