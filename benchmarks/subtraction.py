"""How much of each client's update a reader of the public folder gets by subtracting rounds."""

from collections import defaultdict

import numpy as np
from experiment import (
    CLIENTS,
    CROWDS,
    SPLITS,
    command_line,
    each_seed,
    federation,
    mnist_task,
    print_header,
    print_row,
)
from public_record import published_models

CLASSES = 10
BATCH_SIZE, LEARNING_RATE = 128, 0.02
EARLY_SHARE = 0.1  # Of the rounds. Updates still change fast in these, so they are left out.
DIRECTIONS = 12  # The model's own movement is allowed for along this many principal directions.


class RecordedClassifier:
    """A linear classifier, whose updates soon settle. It keeps them, to judge the estimates by."""

    def __init__(self, mnist):
        self._shares = [_with_a_bias(mnist.client_dataset(client)) for client in range(CLIENTS)]
        self.commonest = [np.bincount(labels).argmax() for _, labels in self._shares]
        self.updates = defaultdict(dict)  # By client, and by the rounds committed before.

    def initial_weights(self):
        return {"w": np.zeros((self._shares[0][0].shape[1], CLASSES), np.float32)}

    def train(self, weights, context):
        w, (images, labels) = weights["w"].copy(), self._shares[context.client]
        order = np.random.default_rng(context.seed).permutation(len(labels))
        for rows in np.array_split(order, -(-len(order) // BATCH_SIZE)):
            batch = images[rows]
            logits = batch @ w
            errors = np.exp(logits - logits.max(1, keepdims=True))
            errors /= errors.sum(1, keepdims=True)
            errors[np.arange(len(rows)), labels[rows]] -= 1
            w -= LEARNING_RATE / len(rows) * (batch.T @ errors)
        self.updates[context.client][context.committed] = (w - weights["w"]).ravel()
        return {"w": w}

    def mean_updates(self, first):
        late = ([u for done, u in self.updates[c].items() if done >= first] for c in range(CLIENTS))
        return np.array([np.mean(own, axis=0) for own in late])


def _with_a_bias(dataset):
    images, labels = (tensor.numpy() for tensor in dataset.tensors)
    return np.pad(images.reshape(len(images), -1), [(0, 0), (0, 1)], constant_values=1), labels


def participation(counted):
    """Each client's weight in each round's mean."""
    return np.array([np.isin(range(CLIENTS), clients) / len(clients) for clients in counted])


def estimated_updates(models, weights):
    """Least squares for each client's mean update. `models` has one row more than `weights`.

    An update also depends on where the model stands. Without the terms for that, the pull back
    towards the optimum would be noise, and the estimates far worse.
    """
    starts = models[:-1] - models[:-1].mean(0)
    positions = np.linalg.svd(starts, full_matrices=False).U[:, : min(DIRECTIONS, len(starts) // 3)]
    known = np.hstack([weights, positions])
    return np.linalg.lstsq(known, np.diff(models, axis=0), rcond=1e-9)[0][:CLIENTS]


def cosines(estimates, truths):
    """0 for a client that was never counted, of which there is no estimate."""
    lengths = np.linalg.norm(estimates, axis=1) * np.linalg.norm(truths, axis=1)
    return np.sum(estimates * truths, axis=1) / np.maximum(lengths, 1e-30)


def outcome(mnist, arguments, **settings):
    """For each client, how well it is estimated, and what it hides among."""
    task = RecordedClassifier(mnist)
    with federation(task, arguments, dropout=arguments.dropout, **settings) as result:
        models, counted = zip(*published_models(result.out), strict=True)
    first = int(EARLY_SHARE * arguments.rounds)
    weights = participation(counted[first + 1 :])
    estimates = estimated_updates(np.array(models[first:], np.float64), weights)

    truths = task.mean_updates(first)
    alike = (weights[:, :, None] == weights[:, None, :]).all(0)
    # A client with many images of a digit raises that digit's bias.
    guesses = estimates[:, -CLASSES:].argmax(1)
    return {
        "cosine": cosines(estimates, truths),
        "guessed": guesses == task.commonest,
        "hides among": alike.sum(1),
        "cosine of their sum": cosines(alike @ truths, truths),
    }


def cells(outcomes):
    pooled = {key: np.concatenate([each[key] for each in outcomes]) for key in outcomes[0]}
    return (
        f"{pooled['hides among'].min()} to {pooled['hides among'].max()}",
        f"{np.median(pooled['cosine']):.2f}",
        ", ".join(f"{np.median(each['cosine']):.2f}" for each in outcomes),
        f"{pooled['cosine'].max():.2f}",
        f"{pooled['guessed'].sum()} of {len(pooled['guessed'])}",
        f"{np.median(pooled['cosine of their sum']):.2f}",
    )


if __name__ == "__main__":
    parser = command_line(__doc__, rounds=100, seeds=[0, 1, 2])
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--dropout", type=float, default=0.1)
    arguments = parser.parse_args()
    print_header(
        *("Split", "Settings", "Hides among", "Median cosine", "By seed", "Worst"),
        *("Commonest digit guessed", "Cohort's true sum"),
    )
    for split in arguments.splits:
        trials = [(mnist_task(each, **SPLITS[split]), each) for each in each_seed(arguments)]
        for label, crowd in CROWDS.items():
            print_row(split, label, *cells([outcome(*trial, **crowd) for trial in trials]))
