"""One Fabric network for a whole test process. Name this in `pytest_plugins`."""

import pytest
from fabric_network import free_ports, running_network


@pytest.fixture(scope="session")
def fabric(tmp_path_factory):
    with running_network(tmp_path_factory.mktemp("fabric"), free_ports()) as network:
        yield network
