"""The decoder gives what was sent, or `MalformedError`: never anything else, whatever the bytes."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sb3_frl.network import protocol
from sb3_frl.network.protocol import MalformedError

LAYOUT = protocol.result_layout(5, 2)
RESULT = protocol.Result(agent=1, ticket="0" * 32, n_steps=7, n_episodes=2, mean_return=-1.5, mean_length=3.5)
ARRAYS = {"update": np.arange(5, dtype="f4"), "moments": np.ones((2, 2))}
BODY = protocol.pack(RESULT, protocol.pack_arrays(ARRAYS))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def decode(body):
    message, payload = protocol.unpack(body, protocol.FROM_SITE)
    return message, protocol.unpack_arrays(payload, LAYOUT)


def check_sound_or_refused(body):
    with contextlib.suppress(MalformedError):
        message, decoded = decode(body)
        assert type(message.agent) is type(message.n_steps) is int and 0 <= message.n_steps < 2**40
        assert np.isfinite([message.mean_return, message.mean_length]).all()
        assert {name: (array.dtype, array.shape) for name, array in decoded.items()} == LAYOUT


@given(arrays("f4", 5), arrays("f8", (2, 2)), st.floats(allow_nan=False, allow_infinity=False))
def test_every_bit_arrives(update, moments, mean):
    sent = RESULT.model_copy(update={"mean_return": mean})
    body = protocol.pack(sent, protocol.pack_arrays({"update": update, "moments": moments.T}))
    message, decoded = decode(body)
    assert message == sent and len(body) <= protocol.most_bytes(LAYOUT)
    assert (decoded["update"].tobytes(), decoded["moments"].tobytes()) == (update.tobytes(), moments.T.tobytes())


def test_a_body_that_is_cut_off_anywhere_or_goes_on_is_refused():
    for body in [*(BODY[:length] for length in range(len(BODY))), BODY + b"\0"]:
        with pytest.raises(MalformedError):
            decode(body)


@settings(max_examples=200)
@given(st.integers(0, len(BODY)), st.integers(0, 8), st.binary(max_size=8))
def test_changed_bytes(start, length, inserted):
    check_sound_or_refused(BODY[:start] + inserted + BODY[start + length :])


@settings(max_examples=100)
@given(st.sampled_from([*protocol.Result.model_fields, "returns"]), JSON)
def test_any_json_in_any_field(name, value):
    line = json.dumps(RESULT.model_dump() | {name: value}).encode()
    check_sound_or_refused(line + BODY[BODY.index(b"\n") :])


@settings(max_examples=100)
@given(
    st.sampled_from(["F32", "F64", "BF16", "F8_E4M3", "F4", "BOOL", "O"]),
    st.lists(st.sampled_from([0, 1, 5, -1, 2**32, 2**63, 2**64 - 1]), max_size=3) | JSON,
    st.sampled_from([[32, 52], [32, 32], [0, 20], [52, 32], [32, 2**63]]),
)
def test_any_description_of_an_array(dtype, shape, offsets):
    moments = {"dtype": "F64", "shape": [2, 2], "data_offsets": [0, 32]}
    header = json.dumps({"moments": moments, "update": {"dtype": dtype, "shape": shape, "data_offsets": offsets}})
    payload = len(header).to_bytes(8, "little") + header.encode() + bytes(min(offsets[1], 52))
    check_sound_or_refused(protocol.pack(RESULT, payload))


@pytest.mark.parametrize("line", [b"[" * 4000, b" " * 9000 + b"{}", b'{"kind":"ready","agent":true}', b"\x80\x04N."])
def test_lines_that_are_no_message(line):
    with pytest.raises(MalformedError):
        protocol.unpack(line, protocol.FROM_SITE)


@given(st.text(max_size=400))
def test_text_arrives_as_one_short_printable_line(text):
    line = json.dumps({"kind": "failure", "agent": 0, "cause": f"\x1b[2J\n\u202e{text[:300]}"}).encode()
    cause = protocol.unpack(line, protocol.FROM_SITE)[0].cause
    assert cause.isprintable() and len(cause) <= protocol.TEXT_LENGTH
