"""Fabric's libraries are an optional extra. This module alone can be imported without them."""

from importlib.util import find_spec

from dppfl.schemas.errors import InputError


def require_fabric_extra() -> None:
    if find_spec("fabric_protos") is None:
        raise InputError("Hyperledger Fabric needs more packages: pip install 'dppfl[fabric]'")
