"""What every transport offers: records at least once, in order within a partition, replayable."""

from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Protocol

from dppfl.schemas.wire.topics import Partition, Positions, Record, Topic


class Bus(Protocol):
    """One federation's topics. Outages are waited out; wrong settings raise `InputError`."""

    @property
    def connected(self) -> bool:
        """False while the broker is out of reach, when others' silence proves nothing."""

    async def start(self) -> None:
        """Wait for the broker, and make sure that the topics exist."""

    async def close(self) -> None: ...

    async def publish(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        """Return once the values are stored, in order, in the partition that `key` selects.

        A retry may store a value twice. Heartbeats get one try and may be lost.
        """

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]:
        """The position after the last record, for every partition of the topics."""

    def read(
        self, topics: Collection[Topic], start: Positions
    ) -> AsyncGenerator[list[Record], None]:
        """Follow the topics for ever, in batches of a few MiB at most.

        Partitions that `start` leaves out are read from their beginning. Heartbeats are read
        from the present, whatever `start` says. Several readers may run at once.
        """
