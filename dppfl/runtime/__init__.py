"""The asyncio driver that runs agents against a bus and a ledger."""
