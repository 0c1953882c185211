"""The parts of the Fabric adapter that need no network: settings, identities and range plans."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from hypothesis import given
from hypothesis import strategies as st

from dppfl.chaincode_adapter.fabric import ranges as fabric_ranges
from dppfl.chaincode_adapter.fabric.identity import FabricIdentity
from dppfl.chaincode_adapter.fabric.ranges import plan_for
from dppfl.cli import main
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.fabric_file import read_fabric_settings
from dppfl.schemas.wire.primitives import VectorRef, chunk_count

SETTINGS = '[fabric]\npeer = "peer:7051"\ntls_ca = "ca.crt"\norganisation = "A"\nmsp = "../msp"\n'


def vectors(count, size):
    return [VectorRef(1, "client", size, bytes(32 * chunk_count(size)))] * count


@given(st.integers(4, 200), st.integers(1, 3_000_000), st.sampled_from(["chain", "chain+store"]))
def test_ranges_cover_each_chunk_once_and_fit_a_transaction(count, length, asked):
    refs = vectors(count, 8 * length)
    plan = plan_for(asked, refs)
    if plan.aggregation == "digests":
        assert count > 160 or count * 8 * length > 2**31
        return
    parts = [range(*part) for part in (*plan.earlier, plan.last)]
    assert [chunk for part in parts for chunk in part] == list(range(refs[0].chunks))
    for part in parts:
        assert count * sum(map(refs[0].chunk_size, part)) <= fabric_ranges.MAX_RANGE_BYTES


@pytest.mark.parametrize(
    ("asked", "count", "size", "done"),
    [
        ("chain+store", 16, 2**22, "chain+store"),
        ("chain+store", 16, 2**22 + 8, "chain"),
        ("chain", 16, 2**27, "chain"),
        ("chain", 16, 2**27 + 8, "digests"),
        ("chain", 160, 2**20, "chain"),
        ("chain", 161, 2**20, "digests"),
        ("chain", 1000, 80_000, "chain"),
        ("digests", 4, 80, "digests"),
    ],
)
def test_the_stated_sizes_decide_how_a_round_is_aggregated(asked, count, size, done):
    assert plan_for(asked, vectors(count, size)).aggregation == done


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_paths_in_settings_start_from_the_file(tmp_path, encoding):
    (tmp_path / "a.toml").write_text(SETTINGS, encoding, newline="\r\n")
    settings = read_fabric_settings(tmp_path / "a.toml")
    assert (settings.tls_ca, settings.msp) == (f"{tmp_path}/ca.crt", f"{tmp_path.parent}/msp")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SETTINGS.replace("peer:", "grpcs://peer:"), "no scheme"),
        (SETTINGS.replace(":7051", ""), "HOST:PORT"),
        (
            SETTINGS + 'chanel = "x"',
            "did you mean `fabric.channel`",
        ),
        (SETTINGS + 'tls_key = "x"', "go together"),
        (SETTINGS.replace("[fabric]", ""), r"has no \[fabric\] table"),
    ],
)
def test_wrong_settings_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_fabric_settings(tmp_path / "a.toml")


def write_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    form = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, *form))
    return key


@pytest.fixture
def msp_key(tmp_path):
    for folder in ("signcerts", "keystore"):
        (tmp_path / folder).mkdir()
    write_key(tmp_path / "keystore/an_older_sk")
    key, name = write_key(tmp_path / "keystore/priv_sk"), x509.Name.from_rfc4514_string("CN=user")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (tmp_path / "signcerts/cert.pem").write_bytes(certificate)
    return key


def test_signatures_are_low_s_and_by_the_certificates_key(tmp_path, msp_key):
    identity = FabricIdentity.load("A", tmp_path)
    for _ in range(40):
        signature = identity.sign(b"message")
        msp_key.public_key().verify(signature, b"message", ec.ECDSA(hashes.SHA256()))
        assert utils.decode_dss_signature(signature)[1] <= msp_key.curve.group_order // 2


@pytest.mark.parametrize(
    ("removed", "message"),
    [("keystore/priv_sk", "key for the certificate"), ("signcerts/cert.pem", "no certificate")],
)
def test_an_incomplete_msp_folder_says_what_it_lacks(tmp_path, msp_key, removed, message):
    (tmp_path / removed).unlink()
    with pytest.raises(InputError, match=message):
        FabricIdentity.load("A", tmp_path)


def test_a_package_is_private_repeatable_and_never_overwritten(tmp_path, msp_key):
    def package(name, key="keystore/priv_sk"):
        certificate = tmp_path / "signcerts/cert.pem"
        tls = [
            "--tls-ca",
            certificate,
            "--tls-certificate",
            certificate,
            "--tls-key",
            tmp_path / key,
        ]
        arguments = ["chaincode", "package", tmp_path / name, "--address", "host:9999", *tls]
        return CliRunner().invoke(main, list(map(str, arguments)))

    first = package("a.tar.gz")
    content = (tmp_path / "a.tar.gz").read_bytes()
    assert first.stdout == package("b.tar.gz").stdout == f"dppfl:{sha256(content).hexdigest()}\n"
    assert (tmp_path / "a.tar.gz").stat().st_mode & 0o077 == 0
    assert "File exists" in package("a.tar.gz").stderr
    assert "is not a PEM file" in package("c.tar.gz", key="a.tar.gz").stderr
