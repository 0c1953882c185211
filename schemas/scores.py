"""A score in words. It is a percentage only where the task says that it is an accuracy."""

ACCURACY = "accuracy"
UNNAMED = "score"


def score_value(name: str, value: float) -> str:
    return f"{value:.2%}" if name == ACCURACY and 0 <= value <= 1 else f"{value:.4g}"


def score_words(name: str, validation: float | None, test: float | None) -> list[str]:
    """Such as "validation accuracy 93.25%" and "test R² 0.9266"."""
    scores = (("validation", validation), ("test", test))
    return [f"{on} {name} {score_value(name, value)}" for on, value in scores if value is not None]
