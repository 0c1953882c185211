"""The model for tables, in NumPy: a linear map, plus one hidden layer beside it.

The hidden layer starts with no say in the output. So a small table gets a linear model's
steadiness, and a large one can still learn what is not linear.
"""

import numpy as np
from numpy.typing import NDArray

from dppfl.learning.table.schema import Classes, Rows, Schema
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.task import Context, Weights

Matrix = NDArray[np.float32]

_MOMENTUM = 0.9
_MAX_GRADIENT_NORM = 1.0
_MIN_STEPS = 40  # A round of a client with few rows still gets somewhere.
_PRIOR_PRECISION = 3.0
_BLOCK_CELLS = 1_000_000


def shapes(schema: Schema) -> dict[str, tuple[int, ...]]:
    """As torch.nn.Linear lays them out."""
    tensors = {"linear.weight": (schema.outputs, schema.inputs), "linear.bias": (schema.outputs,)}
    if schema.hidden:
        tensors["hidden.weight"] = (schema.hidden, schema.inputs)
        tensors["hidden.bias"] = (schema.hidden,)
        tensors["output.weight"] = (schema.outputs, schema.hidden)
    return tensors


def initial_weights(schema: Schema, seed: int) -> Weights:
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes(schema).items()}
    if schema.hidden:
        hidden = weights["hidden.weight"]
        hidden[:] = np.random.default_rng(seed).normal(size=hidden.shape)
        hidden /= np.sqrt(len(schema.features))
        # Inputs that training may never see must not sway a prediction.
        hidden[:, len(schema.quantities) : 2 * len(schema.quantities)] = 0
        for category, start in schema.category_starts():
            hidden[:, start] = 0
            hidden[:, start + 1 + len(category.values) : start + category.width] = 0
    return weights


def predict(schema: Schema, weights: Weights, rows: Rows) -> Matrix:
    """For each row, the probability of each class, or the one standardised value."""
    size = max(1, _BLOCK_CELLS // (schema.inputs + schema.hidden))
    blocks = (rows[start : start + size] for start in range(0, len(rows), size))
    return np.concatenate([_forward(schema, weights, _inputs(schema, b))[0] for b in blocks])


def score(schema: Schema, weights: Weights, rows: Rows) -> float | None:
    """Accuracy, or for regression R², which rows that all have the same label do not have."""
    predictions = predict(schema, weights, rows)
    if isinstance(schema.label, Classes):
        return float((predictions.argmax(axis=1) == rows.targets).mean())
    if not np.ptp(rows.targets):
        return None
    error = np.square(predictions[:, 0] - rows.targets).mean(dtype=np.float64)
    return float(1 - error / rows.targets.var(dtype=np.float64))


def gradients(schema: Schema, weights: Weights, rows: Rows) -> Weights:
    """Of the mean cross-entropy, or of half the mean squared error."""
    inputs = _inputs(schema, rows)
    error, hidden = _forward(schema, weights, inputs)
    if isinstance(schema.label, Classes):
        error[np.arange(len(rows)), rows.targets.astype(np.intp)] -= 1
    else:
        error[:, 0] -= rows.targets
    error /= len(rows)
    result = {"linear.weight": error.T @ inputs, "linear.bias": error.sum(axis=0)}
    if hidden is not None:
        hidden_error = (error @ weights["output.weight"]) * (hidden > 0)
        result["hidden.weight"] = hidden_error.T @ inputs
        result["hidden.bias"] = hidden_error.sum(axis=0)
        result["output.weight"] = error.T @ hidden
    return result


def train(
    schema: Schema, start: Weights, rows: Rows, settings: TableSettings, context: Context
) -> Weights:
    """One round of SGD with momentum. The rate falls over the run, so that the model settles."""
    batch_size = settings.batch_size or min(256, max(32, len(rows) // 100))
    batches = -(-len(rows) // batch_size)
    epochs = settings.epochs or max(2, -(-_MIN_STEPS // batches))
    # As with a fixed prior, the decay matters less the more rows the federation has.
    decay = settings.weight_decay
    if decay is None:
        decay = min(0.1, _PRIOR_PRECISION / (len(rows) * context.clients))
    progress = min(1.0, context.committed / context.rounds)
    rate = settings.learning_rate * (1 - 0.9 * progress)
    # The pull towards the global model is solved for, not stepped, so it is stable for any mu.
    pull = rate * context.proximal_mu / (1 - _MOMENTUM)

    random = np.random.default_rng(context.seed)
    weights = {name: tensor.copy() for name, tensor in start.items()}
    velocity = {name: np.zeros_like(tensor) for name, tensor in start.items()}
    for _ in range(epochs):
        for batch in np.array_split(random.permutation(len(rows)), batches):
            slopes = gradients(schema, weights, rows[batch])
            norm = sum(float(np.vdot(slope, slope)) for slope in slopes.values()) ** 0.5
            clip = _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM)
            for name, tensor in weights.items():
                velocity[name] *= _MOMENTUM
                velocity[name] += clip * slopes[name] + decay * tensor
                tensor -= rate * velocity[name]
                if pull:
                    tensor -= pull / (1 + pull) * (tensor - start[name])
    return weights


def _inputs(schema: Schema, rows: Rows) -> Matrix:
    count = len(schema.quantities)
    inputs = np.zeros((len(rows), schema.inputs), np.float32)
    missing = np.isnan(rows.quantities)
    inputs[:, :count] = np.where(missing, 0, rows.quantities)
    inputs[:, count : 2 * count] = missing
    inputs[np.arange(len(rows))[:, None], rows.slots] = 1
    return inputs


def _forward(schema: Schema, weights: Weights, inputs: Matrix) -> tuple[Matrix, Matrix | None]:
    outputs = inputs @ weights["linear.weight"].T + weights["linear.bias"]
    hidden = None
    if schema.hidden:
        hidden = np.maximum(inputs @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
        outputs += hidden @ weights["output.weight"].T
    if isinstance(schema.label, Classes):
        outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        outputs /= outputs.sum(axis=1, keepdims=True)
    return outputs, hidden
