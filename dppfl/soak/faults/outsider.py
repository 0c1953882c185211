"""An outsider who can write to the bus."""

from dataclasses import replace as changed
from typing import Any

from dppfl.identity.authority import new_key
from dppfl.schemas.wire import events
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants.audit_check import flipped
from dppfl.soak.simulator.host import World
from dppfl.soak.simulator.shared import parse_once


class Outsider:
    """Follows an event on the bus with one that must change nothing."""

    def __init__(self, world: World) -> None:
        self._world, self._dice = world, world.clock.dice
        self._key = new_key(self._dice.randbytes)
        self._recent: list[tuple[Topic, bytes]] = []

    def see(self, topic: Topic, raw: bytes) -> None:
        world = self._world
        if not world.conditions.faults.forgery:
            return
        self._recent = [*self._recent[-200:], (topic, raw)]
        if world.clock.chance(world.conditions.faults.forgery):
            trick = self._dice.choice(
                ("replayed", "replayed", "bit_flipped", "cut_short", "misfiled", "forged",
                 "foreign", "wrong_role", "dead_heartbeat")
            )  # fmt: skip
            world.conditions.struck[f"event_{trick}"] += 1
            world.clock.after(world.conditions.hop(), self._send, trick, topic, raw)

    def _send(self, trick: str, topic: Topic, raw: bytes) -> None:
        world, dice, event = self._world, self._dice, parse_once(raw)
        signer = world.parties.signers[event.sender]

        def signed_by(author: Signer, payload: Any = event.payload) -> Event[Any]:
            sent_ms = event.sent_ms + 1
            return author.sign(payload, round=event.round, wave=event.wave, sent_ms=sent_ms)

        world.clock.tell("outsider", f"{trick.replace('_', ' ')}: {type(event.payload).__name__}")
        match trick:
            case "replayed":
                topic, raw = dice.choice(self._recent)
            case "bit_flipped":
                raw = flipped(raw, dice.randrange(8 * len(raw)))
            case "cut_short":
                raw = raw[: dice.randrange(len(raw))]
            case "misfiled":
                topic = dice.choice([other for other in world.broker.logs if other is not topic])
            case "forged":
                raw = signed_by(changed(signer, key=self._key)).raw
            case "foreign":
                raw = signed_by(changed(signer, federation=bytes(32))).raw
            case "wrong_role":
                author = "member-0" if event.sender.startswith("client") else "client-0"
                misplaced = signed_by(world.parties.signers[author])
                world.witness.lied([misplaced], spoils=False)
                raw = misplaced.raw
            case "dead_heartbeat":
                world.broker.beat(signed_by(changed(signer, key=self._key), events.Heartbeat()).raw)
                return
        world.broker.append(topic, str(dice.random()), raw)
