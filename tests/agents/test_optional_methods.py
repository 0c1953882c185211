"""How agents find a task's optional methods."""

from types import SimpleNamespace

import pytest

from dppfl.schemas import task as tasks

EXTRAS = [
    kind
    for kind in vars(tasks).values()
    if isinstance(kind, type) and tasks.Protocol in kind.__bases__ and kind is not tasks.Task
]


class Wrapper:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_task_offers_only_the_extra_that_it_implements(extra):
    task = type("Task", (extra,), {})()
    assert [other for other in EXTRAS if tasks.offers(task, other)] == [extra]


def test_a_wrapper_offers_what_it_hands_on():
    task = Wrapper(SimpleNamespace(privacy_spent=lambda context: (1.0, 1e-5)))
    assert tasks.offers(task, tasks.SpendsPrivacy)
    assert not tasks.offers(task, tasks.Evaluates)


def test_a_method_that_is_set_to_none_is_not_offered():
    assert not tasks.offers(SimpleNamespace(evaluate=None), tasks.Evaluates)
