"""A task without torch: scikit-learn's logistic regression on its handwritten digits.

python examples/numpy_model.py
dppfl run --task examples/numpy_model.py:Digits --clients 5 --rounds 10
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import dppfl


class Digits:
    def __init__(self, clients):
        pixels, labels = load_digits(return_X_y=True)
        self.pixels, self.validation_pixels, self.labels, self.validation_labels = train_test_split(
            pixels / 16, labels, test_size=0.2, random_state=0
        )
        self.clients = clients

    def initial_weights(self):
        return {"coef": np.zeros((10, 64)), "intercept": np.zeros(10)}

    def train(self, weights, context):
        own = slice(context.client, None, self.clients)
        model = SGDClassifier(
            "log_loss", learning_rate="constant", eta0=0.1, random_state=context.seed
        )
        model.coef_, model.intercept_ = weights["coef"], weights["intercept"]
        for _ in range(3):
            # A client may lack some digits, so the classes are named.
            model.partial_fit(self.pixels[own], self.labels[own], classes=np.arange(10))
        return {"coef": model.coef_, "intercept": model.intercept_}

    def evaluate(self, weights):
        scores = self.validation_pixels @ weights["coef"].T + weights["intercept"]
        return float(np.mean(scores.argmax(axis=1) == self.validation_labels))


if __name__ == "__main__":
    task = Digits(clients=5)
    result = dppfl.run(task, clients=5, rounds=10)
    print(f"validation accuracy: {task.evaluate(result.weights):.2%}")
