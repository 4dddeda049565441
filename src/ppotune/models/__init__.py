"""Value-head wrappers, their loading and saving, and the reference model."""
