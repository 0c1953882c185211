"""The paper's baseline: groups and additive shares, with no masks, signatures, checks or ledger."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from experiment import CLIENTS, context

from dppfl.protocol.grouping import form_groups
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.model.encoding import encoding_for
from dppfl.protocol.model.update import encoded_update
from dppfl.protocol.reputation import STARTING_REPUTATION
from dppfl.protocol.secure_sum.shares import Wave, shared_secret
from dppfl.protocol.secure_sum.sums import Pool, vector_bytes, write_masked
from dppfl.protocol.secure_sum.vectors import MemoryVectors, in_order, read_whole, write_whole
from dppfl.schemas.wire.rules import Rules

SPOILT_BYTES = 64


class SharedSum:
    """One round's sum of updates, through the functions that clients and the committer call."""

    def __init__(self, base, clients):
        self._base, self._encoding = base, encoding_for(Rules(), clients)
        self._scale = 2.0 ** self._encoding.scales[0]  # Every part has the same.
        self._vectors, self._uploads = MemoryVectors(), {}

    def share(self, group):
        """`group` maps each member's name to its trained model."""
        wave = Wave(bytes(32), round=1, wave=0, model=bytes(32))
        keys = {name: X25519PrivateKey.generate() for name in group}
        public = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
        size = vector_bytes(self._encoding.field, self._base.layout.parameters)
        for name, local in group.items():
            mates = (mate for mate in group if mate != name)
            secrets = {mate: shared_secret(keys[name], public[mate]) for mate in mates}
            received, given = wave.share_seeds(name, secrets)
            self._uploads[name] = write_masked(
                self._vectors.create(1, name, size),
                self._encoding.field,
                encoded_update(local, self._base, [self._scale] * len(self._base.layout.parts)),
                added=received,
                subtracted=given,
                each=in_order,
            )

    def spoil(self, name):
        """With no signed digest to hold it against, an upload is whatever arrives."""
        upload = self._uploads[name]
        data = read_whole(self._vectors, upload)
        data[:SPOILT_BYTES] = 0
        self._uploads[name] = write_whole(self._vectors.create(1, name, upload.size), data)

    def mean_update(self):
        field, uploads = self._encoding.field, tuple(self._uploads.values())
        pool = Pool(tuple(self._uploads), uploads, mask_sums=())
        divisor = self._scale * len(uploads)
        chunks = [
            field.centred(pool.unmask(field, self._vectors, chunk)) / divisor
            for chunk in range(uploads[0].chunks)
        ]
        return np.concatenate(chunks)[: self._base.layout.parameters]

    def next_model(self):
        layout = self._base.layout
        moved = np.split(np.concatenate(self._base.flat) + self.mean_update(), layout.starts[1:-1])
        model = Model(layout)
        for tensor, values in zip(model.flat, moved, strict=True):
            tensor[:] = values
        return model


def grouping_alone(task, arguments, corrupt=()):
    """Each round's weights. The clients in `corrupt` spoil their uploads."""
    weights = task.initial_weights()
    model = Model.of(layout := Layout.of(weights), weights)
    index = {f"client-{client}": client for client in range(CLIENTS)}
    reputation = dict.fromkeys(index, float(STARTING_REPUTATION))
    for number in range(1, arguments.rounds + 1):
        total = SharedSum(model, CLIENTS)
        for group in form_groups(reputation, {}, Rules().third_member_score):
            contexts = {name: context(index[name], CLIENTS, number, arguments) for name in group}
            trained = {name: task.train(model.weights(), contexts[name]) for name in group}
            total.share({name: Model.of(layout, trained[name]) for name in group})
        for client in corrupt:
            total.spoil(f"client-{client}")
        model = total.next_model()
        yield model.weights()
