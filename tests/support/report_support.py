"""Small real runs for the report's tests."""

import re

import numpy as np
import pytest
from audit_support import PATIENT, Drift, Run, cli, mask_wrongly
from markupsafe import Markup

from dppfl.report.rounds import RunHistory
from dppfl.schemas.errors import RunError


class Troubled(Drift):
    """Client 1 sends NaN in round 2, and round 3 is skipped because most clients fail."""

    def train(self, weights, context):
        if context.round == 3 and context.client > 0:
            raise ValueError("no data today")
        if (context.round, context.client) == (2, 1):
            weights["weight"][0] = np.nan
        return super().train(weights, context)

    def privacy_spent(self, context):
        return 0.5 * context.round + 0.125 * context.client, 1e-5

    def score_name(self):
        return "accuracy"


class Named(Drift):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def score_name(self):
        return self.name


class Broken(Drift):
    def train(self, weights, context):
        raise ValueError("no data")


class Poisoned(Drift):
    """Client 5 spoils the second cohort."""

    def train(self, weights, context):
        weights["weight"] += -5 if context.client == 5 else 0.1
        return weights

    def holdout_score(self, weights):
        return float(1 / (1 + abs(weights["weight"][0] - 1)))


class Uneven(Drift):
    """All move alike, but for the factors given by round and client. NaN makes a client decline."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def train(self, weights, context):
        weights["weight"] += np.float32(self.factors.get((context.round, context.client), 1) / 64)
        return weights


def cheated_run(root, **settings):
    """Client 4 masks wrongly from round 2: that seal fails, and round 3's proofs name it."""
    with pytest.MonkeyPatch.context() as patch:
        mask_wrongly(patch, "client-4", range(2, 99))
        return patient_run(root, **{"clients": 9, "rounds": 3} | settings)


def patient_run(root, task=None, **settings):
    return Run.make(root, task, deadlines=PATIENT, **settings)


def stopped_run(root):
    try:
        patient_run(root, Broken(), clients=3)
    except RunError:
        return Run.at(root)
    raise AssertionError("a run with no working client went on")


def page_of(run, *options, exit_code=0):
    """The words on the run's page."""
    assert cli("report", run.root, *options).exit_code == exit_code
    body = (run.root / "report.html").read_text("utf-8").partition("<body>")[2]
    return Markup(re.sub("<(?=d[dt]|t[dh]|li)", " <", body.partition("<script")[0])).striptags()


def history_of(run):
    history = RunHistory()
    return history, run.audit(on_round=history.add)
