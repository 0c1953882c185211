"""One Fabric network for a whole test process. Name this in `pytest_plugins`."""

import pytest
from fabric_network import free_ports, running_network
from memory_channel import MemoryChannel


@pytest.fixture(scope="session")
def fabric(tmp_path_factory):
    with running_network(tmp_path_factory.mktemp("fabric"), free_ports()) as network:
        yield network


@pytest.fixture(params=["memory", pytest.param("fabric", marks=pytest.mark.fabric)])
def channel(request):
    """Where the chaincode runs. A test that takes this runs twice."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def memory():
    return MemoryChannel()
