"""The grouping coordinator. Read agent.py, and then the phases in the order that it lists."""

from dppfl.agents.coordinator.agent import Coordinator

__all__ = ["Coordinator"]
