"""Training that would be lost, or that moves nothing, is refused with the remedy."""

import copy
from functools import partial

import pytest
import torch
from learning_support import context, same_weights
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch_zoo import accuracy, mlp, points, quantisation_aware

import dppfl
from dppfl.schemas.errors import InputError

TorchTask = partial(dppfl.TorchTask, device="cpu")


def task_with(**options):
    usual = {"make_model": mlp, "client_dataset": points, "validation": points(9)}
    return TorchTask(**usual | options)


def trained(task, **more):
    return task.train(task.initial_weights(), context(**more))


def descend(model, data, rate=0.1, loss=F.cross_entropy):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    loss(model(data.tensors[0]), data.tensors[1]).backward()
    optimizer.step()
    optimizer.zero_grad()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3)
        self.spare = nn.Linear(8, 3)
        self.spare.weight = self.head.weight
        self.centre, self.table = torch.zeros(8), {}
        self.register_buffer("scale", torch.ones(8), persistent=False)

    def forward(self, inputs):
        return self.head((self.base(inputs) - self.centre) * self.scale) + self.table.get(0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.base.requires_grad_(), "'base.weight'.*leave it trainable in `make_model`"),
        (lambda m: m.base.bias.data.add_(1e-6), "'base.bias', which is frozen"),
        (lambda m: m.base.bias.numpy().fill(0), "'base.bias', which is frozen"),
        (lambda m: setattr(m, "base", nn.Linear(8, 8)), "'base.weight', which is frozen"),
        (lambda m: setattr(m, "extra", nn.Parameter(torch.ones(1))), "added the tensor 'extra'"),
        (lambda m: delattr(m, "spare"), "removed the tensor 'spare.bias'"),
        (lambda m: prune.l1_unstructured(m.head, "bias", 1), "added the tensor 'head.bias_mask'"),
        (lambda m: setattr(m, "spare", nn.Linear(8, 3)), "untied 'spare.weight'"),
        (lambda m: m.centre.add_(1), "left in 'centre'.*register_buffer"),
        (lambda m: setattr(m, "scale", m.scale * 2), "left in 'scale'"),
        (lambda m: m.table.update({0: torch.ones(3)}), "left in 'table.0'"),
    ],
)
def test_a_change_that_is_not_sent_is_refused_in_any_round(change, message):
    def fit(model, data, context):
        if context.round == 2:
            change(model)
        descend(model, data)

    task = task_with(make_model=Net, fit=fit)
    first = trained(task)
    with pytest.raises(InputError, match=message):
        trained(task, round=2, rounds=2)
    assert same_weights(trained(task), first)


def test_a_run_that_unfreezes_a_layer_fails_and_names_it(tmp_path):
    def fit(model, data, context):
        descend(model.requires_grad_() if context.round > 1 else model, data)

    with pytest.raises(dppfl.DppflError, match=r"'base\.weight', which is frozen"):
        dppfl.run(task_with(make_model=Net, fit=fit), clients=3, rounds=3, out=tmp_path / "run")


def layer(prepare, forward=None):
    """A model that `prepare` adds to, and whose training passes through `forward`."""

    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            prepare(self)

        def forward(self, inputs):
            return super().forward(inputs if forward is None else forward(self, inputs))

    return {"make_model": Layer}


def test_a_scaler_that_fit_learns_inside_the_model_is_refused():
    def fit(model, data, context):
        model.scaler.fit(data.tensors[0].numpy())
        descend(model, data)

    options = layer(
        lambda self: setattr(self, "scaler", StandardScaler().fit(torch.eye(8).numpy())),
        lambda self, x: torch.tensor(self.scaler.transform(x.numpy())),
    )
    with pytest.raises(InputError, match=r"left in 'scaler\.mean_'"):
        trained(task_with(fit=fit, **options))


def test_a_head_that_fit_and_score_share_outside_the_model_is_refused():
    head = nn.Linear(3, 3)

    def task(trains):
        return task_with(
            fit=lambda model, data, _: descend(nn.Sequential(model, trains), data),
            score=lambda model, data: accuracy(nn.Sequential(model, head), data),
        )

    trained(task(nn.Linear(3, 3)))
    with pytest.raises(InputError, match=r"`fit` changed 'score\.head\.weight'"):
        trained(task(head))


def test_a_method_scores_only_with_the_modules_that_it_names():
    class Experiment:
        def __init__(self):
            self.previous, self.head = mlp(), nn.Linear(3, 3)

        def fit(self, model, data, context):
            self.previous.load_state_dict(model.state_dict())
            descend(nn.Sequential(model, self.head) if context.client else model, data)

        def score(self, model, data):
            return accuracy(nn.Sequential(model, self.head), data)

    own = Experiment()
    task = task_with(fit=own.fit, score=own.score)
    task.train(task.initial_weights(), context(0))
    with pytest.raises(InputError, match=r"`fit` changed 'score\.head\.weight'"):
        task.train(task.initial_weights(), context(1))


def test_an_optimiser_may_outlive_a_round_but_not_pass_between_clients():
    model = mlp()
    optimizers = [torch.optim.Adam(model.parameters()) for _ in range(3)]

    def task(choose):
        def fit(model, data, context):
            model(data.tensors[0]).sum().backward()
            choose(context.client).step()

        return task_with(make_model=model, fit=fit)

    def cleared(_):
        optimizers[2].state.clear()
        return optimizers[2]

    for each in (task(optimizers.__getitem__), task(cleared)):
        for client in (0, 1, 0, 1):
            each.train(each.initial_weights(), context(client))
    shared = task(lambda _: optimizers[0])
    for client in (1, 0):
        with pytest.raises(InputError, match=r"one optimiser for several clients.*inside `fit`"):
            shared.train(shared.initial_weights(), context(client))


def buffer(value, update):
    def forward(self, inputs):
        self.kept = update(self.kept, inputs)
        return inputs

    return layer(lambda self: self.register_buffer("kept", value), forward)


class LightningModule(nn.Module):
    def training_step(self, batch, index): ...
    def configure_optimizers(self): ...


class Lit(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}


class Twice(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs), inputs


def ema(model, batch):
    model.base.weight.data.mul_(0.99)
    return F.cross_entropy(model(batch[0]), batch[1])


def bound_once():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    return {"make_model": model, "optimizer": lambda _: optimizer}


def with_outside_head():
    head = nn.Linear(3, 3)
    return {"step": lambda model, batch: F.cross_entropy(head(model(batch[0])), batch[1])}


def two_rates(parameters):
    return torch.optim.SGD([{"params": parameters[:2], "lr": 0.1}, {"params": parameters[2:]}])


def replace_bias(self, inputs):
    self.bias = nn.Parameter(self.bias.detach() + 1)
    return inputs


class Guided(nn.Linear):
    def __init__(self, learns):
        super().__init__(3, 3)
        self.learns = learns

    def forward(self, outputs, labels):
        with torch.set_grad_enabled(self.learns):
            guide = super().forward(outputs)
        return F.cross_entropy(outputs + guide, labels)


def annealing():
    def forward(self, inputs):
        self.attention = inputs.softmax(1)
        return inputs / self.temperature

    def fit(model, data, context):
        model.temperature = 0.5
        descend(model, data)

    return layer(lambda self: setattr(self, "temperature", 1.0), forward) | {"fit": fit}


def groups_from_the_last_model_made():
    made = []
    options = layer(lambda self: (made.append(self), setattr(self, "table", torch.ones(2))))
    return options | {"optimizer": lambda _: torch.optim.SGD(made[-1].parameters(), 0.1)}


class FilledOnUse(torch.utils.data.Dataset):
    def __init__(self, _):
        self.records = [{"row": index % 48, "inputs": None} for index in range(300)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        record["inputs"], record["label"] = points(0)[record["row"]]
        return record["inputs"], record["label"]


BUDGET = {"epsilon": 3, "delta": 1e-5}
BEFORE_THE_FIRST_ROUND = [
    (buffer(None, lambda _, x: x.mean(0)), "added the tensor 'kept'.*run one batch"),
    (buffer(torch.zeros(0, 8), lambda old, x: torch.cat([old, x])), "shape of 'kept'.*fixed size"),
    (buffer(torch.tensor(torch.inf), lambda old, x: old.minimum(x.min())), "starts infinite"),
    (buffer(torch.zeros(8).bool(), lambda _, x: x[0] > -9), "'kept'.*as 0 or 1"),
    (buffer(torch.eye(2).to_sparse(), lambda old, _: old), "persistent=False"),
    ({"make_model": quantisation_aware}, "run one batch"),
    ({"make_model": quantisation_aware, "fit": print}, "run one batch"),
    ({"make_model": partial(WithExtraState, 8, 3)}, "`get_extra_state` return one tensor"),
    ({"make_model": partial(nn.Linear, 8, 3, dtype=torch.cfloat)}, "view_as_real"),
    ({"make_model": partial(Twice, 8, 3)}, "returns a tuple.*`loss` and `metric`"),
    ({"make_model": partial(Twice, 8, 3), "loss": lambda x, _: x[0].sum()}, "returns a tuple"),
    ({"make_model": partial(nn.Linear, 7, 3)}, "(?s)cannot be scored.*mat1"),
    ({"make_model": Net, "step": ema}, "'base.weight', which is frozen"),
    ({"make_model": Net, "step": ema, **BUDGET}, "'base.weight'"),
    (layer(lambda _: None, replace_bias), "replaced the parameter 'bias'"),
    (
        layer(lambda self: setattr(self, "mix", torch.randn(8, 8)), lambda self, x: x @ self.mix),
        "draws 'mix' at random.*register_buffer",
    ),
    (
        layer(lambda self: setattr(self, "all", [nn.Linear(8, 8)]), lambda self, x: self.all[0](x)),
        "'all.0.weight'.*ModuleList",
    ),
    (
        layer(
            lambda self: setattr(self, "order", torch.randperm(8).tolist()),
            lambda self, x: x[:, self.order],
        ),
        "draws 'order' at random",
    ),
    (
        layer(
            lambda self: setattr(self, "links", torch.randn(8, 8).relu().to_sparse()),
            lambda self, x: torch.sparse.mm(self.links, x.t()).t(),
        ),
        "draws 'links' at random",
    ),
    ({"make_model": Lit}, "training_step and configure_optimizers would be ignored"),
    ({"make_model": Lit, "step": lambda m, b: m.training_step(b, 0)}, "its configure_optimizers"),
    ({"loss": Guided(learns=True)}, "'loss.weight' lies outside"),
    ({"loss": Guided(learns=True), **BUDGET}, "'loss.weight' lies outside"),
    (with_outside_head(), "'step.head.weight' lies outside"),
    ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number as a tensor, not shape \(24,\)"),
    ({"step": lambda model, batch: model(batch[0]).detach().sum()}, "loss is detached"),
    ({"step": lambda m, b: m(b[0]).sum().detach().requires_grad_()}, "loss is detached"),
    ({"step": lambda model, batch: copy.deepcopy(model)(batch[0]).sum()}, "loss is detached"),
    ({"optimizer": lambda _: torch.optim.Adam(mlp().parameters())}, "not over the parameters"),
    (bound_once(), "same object each time"),
    ({"optimizer": two_rates, "learning_rate": 0.1}, "`learning_rate` would replace"),
    ({"optimizer": torch.optim.LBFGS, **BUDGET}, "LBFGS"),
    ({"schedule": lambda done: done - 1}, "`schedule` gives -1"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("options", "message"), BEFORE_THE_FIRST_ROUND)
def test_it_is_refused_before_the_first_round(options, message):
    with pytest.raises(InputError, match=message):
        task_with(**options).check_client(0)


@pytest.mark.parametrize(
    "options",
    [
        {"make_model": Lit, "step": lambda m, b: m.training_step(b, 0), "optimizer": two_rates},
        layer(lambda self: setattr(self, "example", torch.randn(2, 8))),
        layer(
            lambda self: setattr(self, "grid", torch.ones(8, requires_grad=True)),
            lambda self, x: x + self.grid,
        ),
        {"loss": Guided(learns=False)},
        annealing(),
        groups_from_the_last_model_made(),
        {"client_dataset": FilledOnUse},
        {"fit": lambda model, data, _: descend(model, data) or nn.Sequential(model, mlp())},
        {"fit": lambda model, data, _: descend(model, data) or copy.deepcopy(model.state_dict())},
    ],
)
def test_what_only_looks_like_a_mistake_trains(options):
    task = task_with(**options)
    task.check_client(0)
    assert not same_weights(trained(task), task.initial_weights())


def test_overwriting_the_records_of_a_long_list_is_refused():
    data = FilledOnUse(0)
    list(data)
    with pytest.raises(InputError, match="changed in place, at 'records"):
        trained(task_with(client_dataset=[data]))


def test_the_trial_runs_none_of_the_users_loops_and_leaves_no_trace():
    calls = []
    tried, untried = (task_with(make_model=Net) for _ in range(2))
    tried.check_client(0)
    assert same_weights(trained(tried), trained(untried))
    task_with(fit=lambda *_: calls.append(1), score=lambda *_: calls.append(2)).check_client(0)
    assert not calls


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(8), mlp())


def return_a_copy(model, data, context):
    descend(model, data)
    other = copy.deepcopy(model)
    descend(other, data)
    return other


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda model, data, _: descend(copy.deepcopy(model), data), "moved no weight.*copy"),
        (lambda model, data, _: model(data.tensors[0]).square().sum().backward(), "never calls"),
        (lambda model, data, _: model(data.tensors[0]), "moved no weight"),
        (return_a_copy, "returned another model"),
        (lambda *given: return_a_copy(*given).state_dict(), "returned another model"),
        (
            lambda model, data, _: descend(
                model, data, loss=lambda x, _: x.detach().requires_grad_().sum()
            ),
            "no optimiser applied a gradient",
        ),
    ],
)
def test_a_fit_that_moves_nothing_fails(fit, message):
    with pytest.raises(InputError, match=message):
        trained(task_with(make_model=with_batch_norm, fit=fit))


def load_back_a_copy(model, data, context):
    other = copy.deepcopy(model)
    descend(other, data, rate=0)
    model.load_state_dict(other.state_dict())
    return other


def hinge(outputs, labels):
    return F.relu(-99 - outputs).mean()


@pytest.mark.parametrize(
    ("options", "number"),
    [
        ({"schedule": lambda done: done}, 1),
        ({"loss": hinge}, 1),
        ({"fit": load_back_a_copy}, 1),
        ({"step": lambda model, batch: 0.0}, 2),
        ({"fit": lambda model, data, context: descend(model, data, rate=0)}, 1),
        ({"fit": lambda model, data, context: descend(model, data, loss=hinge)}, 1),
        ({"fit": lambda model, data, context: nn.DataParallel(model)}, 2),
    ],
)
def test_a_client_may_have_nothing_to_learn(options, number):
    task = task_with(**options)
    assert same_weights(trained(task, round=number, rounds=2), task.initial_weights())
