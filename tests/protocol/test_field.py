import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

from dppfl.protocol.model.encoding import encoding_for
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD, FieldSum
from dppfl.schemas.wire.rules import Rules

FIELDS = pytest.mark.parametrize("field", [STANDARD, COMPACT], ids=["standard", "compact"])


@FIELDS
@given(data=st.data())
def test_a_running_sum_equals_python_integers(field, data):
    q = field.prime
    element = st.sampled_from([0, 1, q - 1, q - 2, q // 2]) | st.integers(0, q - 1)
    row = st.lists(element, min_size=3, max_size=3)
    terms = data.draw(st.lists(st.tuples(st.sampled_from([1, -1]), row), max_size=40))
    total, expected = FieldSum(field, 3), [0, 0, 0]
    if data.draw(st.booleans()):
        edge = 2 ** (field.bits - 2)
        expected = [-edge, edge, -1]
        total.start_from(np.array(expected, np.float64))
    for sign, words in terms:
        (total.add if sign > 0 else total.subtract)(np.array(words, field.word))
        expected = [old + sign * word for old, word in zip(expected, words, strict=True)]
    assert total.result().tolist() == [value % q for value in expected]


@FIELDS
@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 10, 16, 17, 1000])
def test_the_largest_elements_never_overflow(field, count):
    largest = np.array([field.prime - 1], field.word)
    for sign in (1, -1):
        total = FieldSum(field, 1)
        for _ in range(count):
            (total.add if sign > 0 else total.subtract)(largest)
        assert total.result()[0] == -sign * count % field.prime


@FIELDS
def test_centring_is_symmetric(field):
    q = field.prime
    words = np.array([0, 1, q // 2, q // 2 + 1, q - 1], field.word)
    assert field.centred(words).tolist() == [0, 1, q // 2, -(q // 2), -1]


@FIELDS
def test_a_stream_is_aes_256_ctr(field):
    seed, chunk = bytes(range(32)), 5
    counter = chunk.to_bytes(12, "big") + (2).to_bytes(4, "big")
    keystream = Cipher(algorithms.AES(seed), modes.CTR(counter)).encryptor().update(bytes(8000))
    expected = np.frombuffer(keystream, field.word) & field.prime
    assert np.array_equal(next(field.draw([AESGCM(seed)], chunk, len(expected))), expected)


def test_a_compact_stream_draws_again_in_place_of_q():
    class Rigged:
        def encrypt_into(self, nonce, zeros, associated, output):
            attempt = int.from_bytes(nonce[:4], "big")
            words = [[7, 2**32 - 1, 2**31 - 1], [1, 2**31 - 1, 3], [4, 5, 6]][attempt]
            output[:12] = np.array(words, "<u4").tobytes()

    assert next(COMPACT.draw([Rigged()], 0, 3)).tolist() == [7, 5, 3]


@given(
    enrolled=st.integers(3, 20_000),
    declared=st.floats(1e-6, 1e6),
    name=st.sampled_from(["standard", "compact", None]),
)
def test_all_clients_at_their_bound_cannot_wrap(enrolled, declared, name):
    encoding = encoding_for(Rules(field=name, range=declared) if name else Rules(), enrolled)
    half, scale = (encoding.field.prime - 1) // 2, 2.0 ** encoding.scales[0]
    assert round(encoding.largest_delta * scale) * enrolled <= half
    if name and encoding.scales[0] < 30:
        assert 2 * declared * scale > half // enrolled, "another bit would have fitted"
