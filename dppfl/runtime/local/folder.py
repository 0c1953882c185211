"""The folders of a run whose agents all share one process: founding one, and reopening it."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dppfl.identity.authority import Authority, new_key
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Charter
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.connect import OpeningBus, disk_bus, remote_bus
from dppfl.runtime.founding import StartingModel, make_genesis, standard_parties
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.reading import flattened, read_toml
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.wire.envelope import Signer, pack, parse, unpack
from dppfl.schemas.wire.primitives import OPERATOR, Frozen
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.storage.files import make_private_folder, unfinished_path, write_atomically
from dppfl.storage.model_file import save_weights
from dppfl.storage.private_folder import PrivateFolder
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

OF_ONE_CALL = ("out", "private", "extend")


class _Identities(Frozen, frozen=True):
    format: int
    keys: dict[str, bytes]


@dataclass(frozen=True, repr=False)
class LocalFederation:
    folder: RunFolder
    private: PrivateFolder
    genesis: bytes
    fingerprint: bytes
    signers: dict[str, Signer]  # The operator's too.

    def open_bus(self, settings: Settings) -> OpeningBus:
        if settings.bus is None:
            return disk_bus(self.folder.log)
        return remote_bus(settings.bus, self.fingerprint, settings.broker)


def saved_settings(folder: RunFolder) -> dict[str, Any]:
    """What a run began with. Empty if the folder is new, and refused if it holds anything else."""
    if not folder.settings.is_file():
        if folder.root.exists() and not folder.root.is_dir():
            raise InputError(f"out: {folder.root} is a file, not a folder")
        if set(folder.root.glob("*")) - {unfinished_path(folder.settings)}:
            raise InputError(f"out: {folder.root} is not empty and holds no run; name a new folder")
        return {}
    saved = read_toml(folder.settings)
    if (found := saved.pop("run_format", None)) != formats.RUN_FOLDER:
        problem = f"has run format {found}: upgrade dppfl" if found else "is not a run's own file"
        raise InputError(f"out: {folder.settings} {problem}; or name a new folder")
    return saved


def save_settings(folder: RunFolder, settings: Settings) -> None:
    kept = {key: value for key, value in flattened(settings).items() if key not in OF_ONE_CALL}
    write_atomically(
        folder.settings, tomli_w.dumps({"run_format": formats.RUN_FOLDER} | kept).encode()
    )


def _private_folder(folder: RunFolder, private: str | None, federation: bytes) -> PrivateFolder:
    root = Path(private) if private else folder.default_private
    if root.is_relative_to(folder.root):
        raise InputError("private: the keys must lie outside the run's folder, which is public")
    for outer in map(RunFolder, root.parents):
        if outer.genesis.is_file() and outer.settings.is_file():
            raise InputError(f"out: this run's keys would lie in {outer.root}, which is public")
    return PrivateFolder(root / federation.hex()[:16])


def found(folder: RunFolder, settings: Settings, start: StartingModel) -> LocalFederation:
    """The genesis is written last, so a founding that was cut short is simply done again."""
    if folder.ledger.exists() or any(folder.log.glob("*.log")):
        raise InputError(f"{folder.root} holds a log but has lost {folder.genesis.name}")
    authority = Authority.create(new_key())
    private = _private_folder(folder, settings.private, authority.signer.federation)
    make_private_folder(private.root.parent)
    save_settings(folder, settings)

    parties = standard_parties(settings.clients, settings.rules.members)
    keys = {name: new_key() for name in parties}
    certificates = [authority.issue(name, parties[name], keys[name].public_key()) for name in keys]
    raw = {
        name: key.private_bytes_raw() for name, key in (keys | {OPERATOR: authority.key}).items()
    }
    make_private_folder(private.root)
    write_atomically(private.identities, pack(_Identities(formats.IDENTITIES, raw)), 0o600)
    if start.has_few_frozen_weights:
        save_weights(private.frozen_weights, start.frozen)
    vectors = VectorFolder(folder.vectors)
    genesis = make_genesis(authority, certificates, start, vectors, settings, unix_ms())
    write_atomically(folder.genesis, genesis)
    return reopen(folder, settings.private)


def saved_charter(folder: RunFolder) -> Charter | None:
    """None if the folder holds no run yet."""
    try:
        return Chain.begin(folder.genesis.read_bytes()).state.charter
    except FileNotFoundError:
        return None
    except (OSError, RefusedError) as error:
        raise InputError(f"cannot reopen {folder.root}: {error}") from None


def frozen_files(folder: RunFolder, settings: Settings, charter: Charter) -> list[Path]:
    private = _private_folder(folder, settings.private, charter.federation)
    return [private.frozen_weights, folder.model]


def reopen(folder: RunFolder, private_root: str | None) -> LocalFederation:
    try:
        genesis = folder.genesis.read_bytes()
        federation = parse(genesis).federation
        private = _private_folder(folder, private_root, federation)
        identities = unpack(private.identities.read_bytes(), _Identities)
    except (OSError, RefusedError) as error:
        raise InputError(
            f"cannot reopen {folder.root}: {error}."
            " If its keys lie elsewhere, name their folder with --private"
        ) from None
    _claim_keys(private, folder, genesis)
    signers = {
        name: Signer(federation, name, Ed25519PrivateKey.from_private_bytes(key))
        for name, key in identities.keys.items()
    }
    return LocalFederation(folder, private, genesis, federation, signers)


def _claim_keys(private: PrivateFolder, folder: RunFolder, genesis: bytes) -> None:
    """Two copies of a run must not share one bookmark. A moved run keeps its keys."""
    if private.claim.exists():
        keys, _, served = os.fsdecode(private.claim.read_bytes()).partition("\0")
        other = RunFolder(Path(served))
        in_use = other.genesis.is_file() and other.genesis.read_bytes() == genesis
        if keys == str(private.root) and other.root != folder.root and in_use:
            raise InputError(
                f"{private.root.parent} serves {other.root}; copy it to {folder.default_private}"
            )
    write_atomically(private.claim, os.fsencode(f"{private.root}\0{folder.root}"), 0o600)


def log_bytes_to_come(state: State) -> int:
    """The vectors of the rounds still to commit, if nobody drops out."""
    pools = len(state.roster.cohorts) if state.rules.cohort_size else 1
    mask_sums = len(state.committee.holder_sets) * pools
    one_round = (len(state.clients) + mask_sums) * state.vector_bytes + state.layout.model_bytes
    return one_round * (state.standing.rounds - state.standing.committed)


def disk_warning(folder: Path, state: State) -> str | None:
    needed, free = log_bytes_to_come(state), shutil.disk_usage(folder).free
    if needed <= free:
        return None
    return (
        f"This run's log will take about {needed / 1e9:,.1f} GB, and the disk has"
        f" {free / 1e9:,.1f} GB free. If it fills up the run stops, and resumes once there is"
        " room: `dppfl prune` makes some."
    )
