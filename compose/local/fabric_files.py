"""Writes a Fabric network's folder: keys, the channel's first block, and a folder for each node.

Paths in a node's configuration are relative, so its folder also serves as a container's volume.
Configuration is written as JSON, which is YAML.
"""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
CHANNEL = CHAINCODE = "dppfl"
PROGRAMS = ("peer", "orderer", "osnadmin", "configtxgen", "cryptogen")
PORTS = ("orderer", "peer1", "peer2", "orderer-admin", "chaincode1", "chaincode2")
DEFAULT_PORT = 7050
PEER_NUMBERS = (1, 2)
# The auditor's organisation may read the channel. It runs no peer, and the chaincode bars it.
MSP_IDS = {"org1": "Org1MSP", "org2": "Org2MSP", "auditor": "AuditorMSP", "ordering": "OrdererMSP"}

_PROJECT_PROGRAMS = Path(__file__).resolve().parents[2] / ".venv" / "bin"
_BUILDER = {
    "detect": """grep -q '"type": *"ccaas"' "$2/metadata.json\"""",
    "build": 'cp "$1/connection.json" "$3"',
    "release": 'mkdir -p "$2/chaincode/server" && cp "$1/connection.json" "$2/chaincode/server"',
}


class LaunchError(Exception):
    pass


@dataclass(frozen=True)
class Network:
    folder: Path
    first_port: int = DEFAULT_PORT
    batch_timeout_ms: int = 100
    containers: bool = False

    def port(self, node: str) -> int:
        return self.first_port + PORTS.index(node)

    def host(self, node: str) -> str:
        """The name by which other nodes know a node."""
        return node if self.containers else "127.0.0.1"

    def address(self, node: str) -> str:
        return f"{self.host(node)}:{self.port(node)}"

    def local_address(self, node: str) -> str:
        return f"127.0.0.1:{self.port(node)}"

    @property
    def listen_host(self) -> str:
        return "0.0.0.0" if self.containers else "127.0.0.1"

    def keys(self, organisation: str) -> Path:
        kind = "ordererOrganizations" if organisation == "ordering" else "peerOrganizations"
        return self.folder / "keys" / kind / organisation

    def user(self, organisation: str, name: str) -> Path:
        return self.keys(organisation) / "users" / f"{name}@{organisation}"

    def peer_command_environment(self, number: int) -> dict[str, str]:
        """What makes Fabric's `peer` command act as an organisation's administrator."""
        return {
            "FABRIC_CFG_PATH": str(self.folder / f"peer{number}"),
            "CORE_PEER_ADDRESS": self.local_address(f"peer{number}"),
            "CORE_PEER_MSPCONFIGPATH": str(self.user(f"org{number}", "Admin") / "msp"),
            "FABRIC_LOGGING_SPEC": "warning",  # Else a page of gRPC's notes buries each answer.
        }


def tool_environment(**extra: str) -> dict[str, str]:
    # Fabric lets such variables override its files, so a shell set up for another network would
    # point these nodes at that one.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CORE_", "ORDERER_", "CONFIGTX_", "FABRIC_CFG_"))
    }
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(_PROJECT_PROGRAMS)])
    return inherited | {"PATH": path} | extra


def run_tool(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(
        command, env=tool_environment(**environment), capture_output=True, text=True
    )
    if done.returncode:
        raise LaunchError(f"{shlex.join(map(str, command))} failed:\n{done.stderr}{done.stdout}")
    return done.stdout


def open_network(
    folder: Path, port: int | None, batch_timeout_ms: int | None, containers: bool
) -> Network:
    """The network in `folder`, which is written first if the folder is new or empty."""
    path = tool_environment()["PATH"]
    if missing := [name for name in (*PROGRAMS, "dppfl") if not shutil.which(name, path=path)]:
        raise LaunchError(f"not on PATH: {', '.join(missing)}. See docs/fabric.md")
    folder = folder.resolve()
    options = {"first_port": port, "batch_timeout_ms": batch_timeout_ms, "containers": containers}
    asked: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    record = folder / "network.json"
    if record.exists():
        stored = json.loads(record.read_text())
        for name, value in ({"version": FORMAT_VERSION} | asked).items():
            if stored[name] != value:
                raise LaunchError(f"{folder} has {name} {stored[name]}, not {value}")
        return Network(folder, **{name: stored[name] for name in options})
    network = Network(folder, **asked)
    _create(network)
    stored = {name: getattr(network, name) for name in options}
    _write(record, {"version": FORMAT_VERSION} | stored)
    return network


def node_commands(network: Network) -> dict[str, list[str]]:
    """What each node runs, in its own folder."""
    commands = {"orderer": ["orderer"]}
    for number in PEER_NUMBERS:
        commands[f"peer{number}"] = ["peer", "node", "start"]
        listen = f"{network.listen_host}:{network.port(f'chaincode{number}')}"
        commands[f"chaincode{number}"] = shlex.split(
            f"dppfl chaincode serve package.tar.gz --listen {listen} --tls-ca tls/ca.crt"
            " --tls-certificate tls/server.crt --tls-key tls/server.key"
            " --writer Org1MSP --writer Org2MSP"
        )
    return commands


def _create(network: Network) -> None:
    if not 1 <= network.first_port <= 65536 - len(PORTS):
        raise LaunchError(f"PORT must be from 1 to {65536 - len(PORTS)}")
    if network.containers and network.first_port != DEFAULT_PORT:
        raise LaunchError(f"compose/fabric.yaml uses the ports from {DEFAULT_PORT}")
    if network.batch_timeout_ms < 1:
        raise LaunchError("the batch timeout must be at least 1 ms")
    folder = network.folder
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise LaunchError(f"{folder} is not empty, and holds no network")
    folder.chmod(0o700)
    try:
        _write_keys(network)
        _write_first_block(network)
        _write_orderer(network)
        for number in PEER_NUMBERS:
            _write_peer(network, number)
            _write_chaincode(network, number)
            _write_settings(network, f"org{number}", number)
        _write_settings(network, "auditor", 2)
    except BaseException:
        shutil.rmtree(folder)  # It was empty, and half a network would block the next try.
        raise


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_keys(network: Network) -> None:
    def organisation(name: str, *nodes: str) -> dict[str, Any]:
        hosts = [{"Hostname": node, "SANS": ["localhost", "127.0.0.1"]} for node in nodes]
        users = {"Count": 1}
        return {"Name": name, "Domain": name, "EnableNodeOUs": True, "Specs": hosts, "Users": users}

    request = network.folder / "cryptogen.yaml"
    peers = [organisation(f"org{n}", f"peer{n}", f"chaincode{n}") for n in PEER_NUMBERS]
    _write(
        request,
        {
            "OrdererOrgs": [organisation("ordering", "orderer")],
            "PeerOrgs": [*peers, organisation("auditor")],
        },
    )
    run_tool("cryptogen", "generate", "--config", request, "--output", network.folder / "keys")
    shutil.copytree(
        network.keys("ordering") / "orderers" / "orderer.ordering", network.folder / "orderer"
    )
    for n in PEER_NUMBERS:
        hosts = network.keys(f"org{n}") / "peers"
        shutil.copytree(hosts / f"peer{n}.org{n}", network.folder / f"peer{n}")
        shutil.copytree(hosts / f"chaincode{n}.org{n}/tls", network.folder / f"chaincode{n}/tls")


def _write_first_block(network: Network) -> None:
    def policies(kind: str, **rules: str) -> dict[str, Any]:
        return {name: {"Type": kind, "Rule": rule} for name, rule in rules.items()}

    def organisation(name: str, **extra: Any) -> dict[str, Any]:
        msp = MSP_IDS[name]
        member, admin, peer = (f"OR('{msp}.{role}')" for role in ("member", "admin", "peer"))
        rules = policies(
            "Signature", Readers=member, Writers=member, Admins=admin, Endorsement=peer
        )
        folder = str(network.keys(name) / "msp")
        return {"Name": msp, "ID": msp, "MSPDir": folder, "Policies": rules, **extra}

    def endpoint(node: str) -> dict[str, Any]:
        return {"Host": network.host(node), "Port": network.port(node)}

    common = policies(
        "ImplicitMeta", Readers="ANY Readers", Writers="ANY Writers", Admins="MAJORITY Admins"
    )
    both = "AND('Org1MSP.peer', 'Org2MSP.peer')"
    certificate = str(network.folder / "orderer/tls/server.crt")
    consenter = endpoint("orderer") | {"ClientTLSCert": certificate, "ServerTLSCert": certificate}
    orderer = {
        "OrdererType": "etcdraft",
        "EtcdRaft": {"Consenters": [consenter], "Options": {"TickInterval": "100ms"}},
        "BatchTimeout": f"{network.batch_timeout_ms}ms",
        "BatchSize": {
            "MaxMessageCount": 100,
            "PreferredMaxBytes": 2 * 2**20,
            "AbsoluteMaxBytes": 99 * 2**20,
        },
        "Organizations": [organisation("ordering", OrdererEndpoints=[network.address("orderer")])],
        "Policies": common | policies("ImplicitMeta", BlockValidation="ANY Writers"),
        "Capabilities": {"V2_0": True},
    }
    peers = [organisation(f"org{n}", AnchorPeers=[endpoint(f"peer{n}")]) for n in PEER_NUMBERS]
    application = {
        "Organizations": [*peers, organisation("auditor")],
        "Policies": common
        | policies(
            "Signature",
            Endorsement=both,
            LifecycleEndorsement=both,
            Admins="AND('Org1MSP.admin', 'Org2MSP.admin')",
        ),
        "Capabilities": {"V2_5": True},
    }
    profile = {
        "Orderer": orderer,
        "Application": application,
        "Policies": common,
        "Capabilities": {"V2_0": True},
    }
    _write(network.folder / "configtx.yaml", {"Profiles": {CHANNEL: profile}})
    run_tool(
        *("configtxgen", "-configPath", network.folder, "-profile", CHANNEL),
        *("-channelID", CHANNEL, "-outputBlock", network.folder / "first.block"),
    )


def _write_orderer(network: Network) -> None:
    tls = {"Enabled": True, "PrivateKey": "tls/server.key", "Certificate": "tls/server.crt"}
    _write(
        network.folder / "orderer/orderer.yaml",
        {
            "General": {
                "ListenAddress": network.listen_host,
                "ListenPort": network.port("orderer"),
                "TLS": tls | {"RootCAs": ["tls/ca.crt"]},
                "LocalMSPDir": "msp",
                "LocalMSPID": MSP_IDS["ordering"],
                "BootstrapMethod": "none",
            },
            "Admin": {
                "ListenAddress": f"{network.listen_host}:{network.port('orderer-admin')}",
                "TLS": tls | {"ClientAuthRequired": True, "ClientRootCAs": ["tls/ca.crt"]},
            },
            "ChannelParticipation": {"Enabled": True, "MaxRequestBodySize": 2**20},
            "FileLedger": {"Location": "data/blocks"},
            "Consensus": {"WALDir": "data/wal", "SnapDir": "data/snapshots"},
            "Operations": {"ListenAddress": "127.0.0.1:0"},
            "Metrics": {"Provider": "disabled"},
        },
    )


def _write_peer(network: Network, number: int) -> None:
    name = f"peer{number}"
    home = network.folder / name
    peer = {
        "id": name,
        "localMspId": MSP_IDS[f"org{number}"],
        "mspConfigPath": "msp",
        "fileSystemPath": "data",
        "address": network.address(name),
        "listenAddress": f"{network.listen_host}:{network.port(name)}",
        "chaincodeListenAddress": "127.0.0.1:0",  # Unused: the peer dials the chaincode.
        "tls": {
            "enabled": True,
            "cert": {"file": "tls/server.crt"},
            "key": {"file": "tls/server.key"},
            "rootcert": {"file": "tls/ca.crt"},
        },
        "BCCSP": {"Default": "SW", "SW": {"Hash": "SHA2", "Security": 256}},
        "discovery": {"enabled": True, "authCacheEnabled": True, "authCacheMaxSize": 1000},
        "gateway": {"enabled": True, "endorsementTimeout": "30s", "broadcastTimeout": "30s"},
        "deliveryclient": {"blockGossipEnabled": False, "reConnectBackoffThreshold": "1s"},
        # At gossip's usual pace the peers take half a minute to find each other after a start.
        "gossip": {
            "externalEndpoint": network.address(name),
            "orgLeader": True,
            "useLeaderElection": False,
            "reconnectInterval": "1s",
            "maxConnectionAttempts": 3600,
            "publishStateInfoInterval": "1s",
            "requestStateInfoInterval": "1s",
        },
        "handlers": {
            "authFilters": [{"name": "DefaultAuth"}, {"name": "ExpirationCheck"}],
            "endorsers": {"escc": {"name": "DefaultEndorsement"}},
            "validators": {"vscc": {"name": "DefaultValidation"}},
        },
    }
    # With no `vm` section, the peer never looks for Docker.
    _write(
        home / "core.yaml",
        {
            "peer": peer,
            "chaincode": {
                "externalBuilders": [{"name": "service", "path": "builder"}],
                "system": dict.fromkeys(("_lifecycle", "cscc", "qscc"), "enable"),
                "installTimeout": "60s",
            },
            "operations": {"listenAddress": "127.0.0.1:0"},
            "metrics": {"provider": "disabled"},
        },
    )
    (home / "builder/bin").mkdir(parents=True)
    for step, line in _BUILDER.items():
        script = home / "builder/bin" / step
        script.write_text(f"#!/bin/sh\n{line}\n")
        script.chmod(0o755)
    exports = network.peer_command_environment(number).items()
    (network.folder / f"org{number}.env").write_text(
        "".join(f"export {key}={shlex.quote(value)}\n" for key, value in exports)
    )


def _write_chaincode(network: Network, number: int) -> None:
    name = f"chaincode{number}"
    tls = network.folder / f"peer{number}/tls"
    package_id = run_tool(
        *("dppfl", "chaincode", "package", network.folder / name / "package.tar.gz"),
        *("--address", network.address(name), "--tls-ca", tls / "ca.crt"),
        *("--tls-certificate", tls / "server.crt", "--tls-key", tls / "server.key"),
    )
    (network.folder / name / "package-id").write_text(package_id)


def _write_settings(network: Network, organisation: str, peer_number: int) -> None:
    host = f"org{peer_number}"
    settings = {
        "peer": network.local_address(f"peer{peer_number}"),
        "tls_ca": f"peer{peer_number}/tls/ca.crt",
        "organisation": MSP_IDS[organisation],
        "msp": str(network.user(organisation, "User1").relative_to(network.folder) / "msp"),
        "channel": CHANNEL,
        "chaincode": CHAINCODE,
    }
    if host != organisation:
        settings["peer_organisation"] = MSP_IDS[host]
    lines = "".join(f'{name} = "{value}"\n' for name, value in settings.items())
    (network.folder / f"{organisation}.toml").write_text(f"[fabric]\n{lines}")
