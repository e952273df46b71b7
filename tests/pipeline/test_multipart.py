"""The multipart parser and encoder."""

import random
from contextlib import suppress

import pytest

from warmfleet.protocol.multipart import (
    MAX_PARTS,
    FormPart,
    InvalidFormError,
    encode_form,
    parse_form,
)

CONTENT_TYPE = 'multipart/form-data; boundary="edge"'
PART = b'--edge\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n'
END = b"--edge--\r\n"


def test_random_forms_round_trip_and_corrupt_ones_raise_only_form_errors():
    rng = random.Random(0)
    fragments = [b"\r\n", b"--", b"\r\n--edg", b"\n", b'"', b"\xff", b"a", b"*=", b";"]
    for _ in range(200):
        contents = [b"".join(rng.choices(fragments, k=rng.randrange(6))) for _ in range(3)]
        parts = [FormPart(f"f{i}[]", memoryview(data)) for i, data in enumerate(contents)]
        parts.append(FormPart("file", memoryview(contents[0]), "a.wav", "audio/wav"))
        data = encode_form("edge", parts)
        assert parse_form(CONTENT_TYPE, data) == parts

        index = rng.randrange(len(data))
        with suppress(InvalidFormError):
            parsed = parse_form(CONTENT_TYPE, data[:index] + rng.choice(fragments) + data[index:])
            encoded = encode_form("other", parsed)
            reparsed = parse_form("multipart/form-data; boundary=other", encoded)
            assert [part[:2] for part in reparsed] == [part[:2] for part in parsed]


@pytest.mark.parametrize(
    ("content_type", "data", "reason"),
    [
        ("application/json", b"{}", "Content-Type"),
        (CONTENT_TYPE, b"", "does not contain its boundary"),
        (CONTENT_TYPE, PART, "closing boundary"),
        (CONTENT_TYPE, PART * (MAX_PARTS + 1) + END, "more than 128 parts"),
        (CONTENT_TYPE, PART.replace(b'"a"', b"a" * 3000) + END, "headers do not end"),
        (CONTENT_TYPE, PART.replace(b'"a"', rb'"a\"; name=\"model"') + END, "invalid name"),
        (CONTENT_TYPE, PART.replace(b'"a"', b"a; filename*=idna''a") + END, "invalid encoding"),
        ("multipart/form-data; boundary*=idna''edge", PART + END, "invalid encoding"),
    ],
    ids=range(8),
)
def test_invalid_form_names_its_cause(content_type, data, reason):
    with pytest.raises(InvalidFormError, match=reason):
        parse_form(content_type, data)
