"""Creates the channel on running nodes and deploys the chaincode, with Fabric's own commands.

Each step first looks whether it is done, so a deployment that was cut short can be run again.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fabric_files import CHAINCODE, CHANNEL, PEER_NUMBERS, LaunchError, Network, run_tool

_STEP_TIMEOUT_S = 120
_DEFINITION = ("--channelID", CHANNEL, "--name", CHAINCODE, "--version", "1", "--sequence", "1")


def deploy(network: Network, check_nodes: Callable[[], None]) -> None:
    steps = [partial(_create_channel, network)]
    steps += [partial(step, network, n) for step in (_join, _approve) for n in PEER_NUMBERS]
    steps += [partial(_commit, network)]
    steps += [partial(_ping, network, n) for n in PEER_NUMBERS]
    for step in steps:
        deadline = time.monotonic() + _STEP_TIMEOUT_S
        while True:
            check_nodes()
            try:
                step()
                break
            except LaunchError:
                # Nodes refuse calls for a moment as they start, and until a leader is elected.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)


def _peer(network: Network, number: int, *arguments: str | Path) -> str:
    return run_tool("peer", *arguments, **network.peer_command_environment(number))


def _orderer_flags(network: Network) -> tuple[str | Path, ...]:
    authority = network.folder / "orderer/tls/ca.crt"
    return ("--orderer", network.local_address("orderer"), "--tls", "--cafile", authority)


def _create_channel(network: Network) -> None:
    tls = network.user("ordering", "Admin") / "tls"
    flags = (
        *("--orderer-address", network.local_address("orderer-admin"), "--ca-file", tls / "ca.crt"),
        *("--client-cert", tls / "client.crt", "--client-key", tls / "client.key"),
    )
    if f'"{CHANNEL}"' in run_tool("osnadmin", "channel", "list", *flags):
        return
    block = network.folder / "first.block"
    answer = run_tool(
        "osnadmin", "channel", "join", "--channelID", CHANNEL, "--config-block", block, *flags
    )
    if not answer.startswith("Status: 201"):  # osnadmin exits 0 on a refusal too.
        raise LaunchError(f"the orderer refused the channel: {answer}")


def _join(network: Network, number: int) -> None:
    if CHANNEL not in _peer(network, number, "channel", "list").split():
        _peer(network, number, "channel", "join", "--blockpath", network.folder / "first.block")


def _is_committed(network: Network, number: int) -> bool:
    answer = _peer(
        network, number, "lifecycle", "chaincode", "querycommitted", "-C", CHANNEL, "-O", "json"
    )
    return any(
        definition["name"] == CHAINCODE
        for definition in json.loads(answer).get("chaincode_definitions", [])
    )


def _approve(network: Network, number: int) -> None:
    if _is_committed(network, number):
        return
    lifecycle = partial(_peer, network, number, "lifecycle", "chaincode")
    home = network.folder / f"chaincode{number}"
    package_id = (home / "package-id").read_text().strip()
    if package_id not in lifecycle("queryinstalled"):
        lifecycle("install", home / "package.tar.gz")
    readiness = json.loads(lifecycle("checkcommitreadiness", *_DEFINITION, "-O", "json"))
    if not readiness["approvals"][f"Org{number}MSP"]:
        lifecycle(
            "approveformyorg", *_DEFINITION, "--package-id", package_id, *_orderer_flags(network)
        )


def _commit(network: Network) -> None:
    if _is_committed(network, 1):
        return
    peers: list[str | Path] = []
    for number in PEER_NUMBERS:
        peers += ["--peerAddresses", network.local_address(f"peer{number}")]
        peers += ["--tlsRootCertFiles", network.folder / f"peer{number}/tls/ca.crt"]
    _peer(
        network,
        1,
        "lifecycle",
        "chaincode",
        "commit",
        *_DEFINITION,
        *peers,
        *_orderer_flags(network),
    )


def _ping(network: Network, number: int) -> None:
    """Succeeds once this peer's gateway can gather both organisations' endorsements."""
    run_tool("dppfl", "chaincode", "ping", network.folder / f"org{number}.toml")
