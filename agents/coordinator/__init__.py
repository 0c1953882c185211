"""The grouping coordinator. Read agent.py, then open.py, ready.py, escrow.py and upload.py."""

from dppfl.agents.coordinator.agent import Coordinator

__all__ = ["Coordinator"]
