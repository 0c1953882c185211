"""One plain broker of each kind for a whole test process. Name this in `pytest_plugins`."""

import pytest
from brokers import Broker


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Broker("kafka", tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def mosquitto(tmp_path_factory):
    with Broker("mosquitto", tmp_path_factory.mktemp("mosquitto")) as broker:
        yield broker
