"""Where things lie in a deployed party's folder."""

from pathlib import Path

from dppfl.storage.private_folder import FROZEN_WEIGHTS, PrivateFolder
from dppfl.storage.run_folder import RunFolder


class AgentLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings_file = root / "agent.toml"
        self.key_file = root / "key.pem"
        self.certificate_file = root / "certificate.pem"
        self.authority_file = root / "authority.pem"
        self.initial_model = root / "initial-model"
        self.frozen_weights = root / FROZEN_WEIGHTS
        self.private = PrivateFolder(root / "state")
        self.run = RunFolder(root / "run")  # The genesis, the final model, and any copy of the log.


def is_agent_folder(path: Path) -> bool:
    return AgentLayout(path).settings_file.is_file()
