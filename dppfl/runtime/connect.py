"""Opening the bus and making the ledger that settings name."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from dppfl.bus.connect import make_bus
from dppfl.bus.disk import DiskBus
from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.fabric.extra import require_fabric_extra
from dppfl.chaincode_adapter.interface import Ledger
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.storage.files import require_private

OpeningBus = AbstractAsyncContextManager[Bus]


def remote_bus(url: str, federation: bytes, settings: BusSettings) -> OpeningBus:
    require_private(settings.key_file, settings.password_file)
    return _opened(make_bus(url, federation.hex(), settings))


def disk_bus(folder: Path) -> OpeningBus:
    return _opened(DiskBus(folder))


@asynccontextmanager
async def _opened(bus: Bus) -> AsyncIterator[Bus]:
    try:
        await bus.start()
        yield bus
    finally:
        await bus.close()


def fabric_ledger(settings: FabricSettings, federation: bytes) -> Ledger:
    require_fabric_extra()
    from dppfl.chaincode_adapter.fabric.ledger import FabricLedger

    return FabricLedger(settings, federation)
