"""Where things lie in a run's folder. It holds no secret."""

from pathlib import Path


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings = root / "run.toml"
        self.genesis = root / "genesis"
        self.log = root / "log"
        self.vectors = self.log / "vectors"
        self.prune_mark = self.log / "pruned.json"
        self.ledger = root / "ledger.sqlite"
        self.model = root / "model.safetensors"
        self.copy_progress = root / "mirror"  # How much of a broker's log has been copied here.

    def earlier_model(self, round: int) -> Path:
        """The result of a run that was then extended."""
        return self.model.with_stem(f"model-round-{round}")

    @property
    def default_private(self) -> Path:
        """Where the keys go unless the user names a place."""
        return self.root.with_name(f"{self.root.name}.private")
