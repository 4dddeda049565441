"""The maths of PPO, as pure functions of tensors."""
