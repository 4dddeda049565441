"""Ready rewards. The package also calls users' rewards, and adds up their scores."""

from ppotune.rewards.ready import exact_match, json_schema, math_answer

__all__ = ["exact_match", "json_schema", "math_answer"]
