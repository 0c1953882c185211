"""Training's use of a secure sum: a model, a client's encoded update, and the step by the mean."""

from dppfl.protocol.model.layout import Layout, Model, frozen_digest, numpy_dtype

__all__ = ["Layout", "Model", "frozen_digest", "numpy_dtype"]
