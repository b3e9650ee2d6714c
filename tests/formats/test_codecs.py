import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.packed_weight import PackedWeight

PER_BYTE = {"binary": 8, "ternary": 5, "ternary2": 5, "int4": 2, "int8": 1}


def pack(codes, encoding):
    ones = np.ones(len(codes), np.float32)
    return PackedWeight.of(CODECS[encoding], codes, ones, ones).packed


def unpack(packed, length, encoding):
    return CODECS[encoding].unpack(packed, len(packed), length)


@settings(deadline=None, max_examples=300)
@given(st.sampled_from(list(PER_BYTE)), st.integers(0, 4), st.integers(0, 300), st.integers(0, 99))
def test_unpack_inverts_pack_at_every_length(encoding, rows, length, seed):
    codes = np.random.default_rng(seed).choice(CODECS[encoding].levels, (rows, length))
    packed = pack(codes.astype(np.int8), encoding)
    assert packed.shape == (rows, (1 + (encoding == "ternary2")) * -(-length // PER_BYTE[encoding]))
    assert packed.nbytes == CODECS[encoding].size(rows, length)
    np.testing.assert_array_equal(unpack(packed, length, encoding), codes)


def test_bytes_are_those_of_the_documented_format():
    assert pack(np.array([[1, -1, 0, 0, 1, 1]], np.int8), "ternary").tolist() == [[200, 2]]
    assert pack(np.array([[1, -1, -1, 1] + [-1] * 4 + [1]], np.int8), "binary").tolist() == [[9, 1]]
    # 4 = 3 * 1 + 1, -2 = 3 * -1 + 1 and 0: the low digits are 2, 2, 1 and the high ones 2, 0, 1.
    assert pack(np.array([[4, -2, 0]], np.int8), "ternary2").tolist() == [[17, 11]]
    assert pack(np.array([[-7, 7, 1]], np.int8), "int4").tolist() == [[0xE0, 0x08]]
    assert pack(np.array([[-127, 5]], np.int8), "int8").tolist() == [[129, 5]]


@pytest.mark.parametrize(
    ("encoding", "code"),
    [("binary", 0), ("ternary", 2), ("ternary2", 5), ("int4", -8), ("int8", -128)],
)
def test_a_code_outside_the_encoding_is_refused(encoding, code):
    with pytest.raises(ValueError, match=f"{code} is not a code"):
        pack(np.array([[1, code]], np.int8), encoding)


def test_invalid_or_short_bytes_are_refused():
    with pytest.raises(ValueError, match="byte 243"):
        unpack(np.array([[243]], np.uint8), 5, "ternary")
    with pytest.raises(ValueError, match="byte 15"):
        unpack(np.array([[15]], np.uint8), 2, "int4")
    with pytest.raises(ValueError, match="rows of 6"):
        unpack(np.array([[0]], np.uint8), 6, "ternary")
