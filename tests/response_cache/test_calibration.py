import numpy as np
import pytest
from click.testing import CliRunner

from warmfleet.cli import main
from warmfleet.response_cache.semantic.calibration import (
    OperatingPoint,
    compute_curve,
    score_pair,
    score_pairs,
    select_operating_point,
)
from warmfleet.response_cache.semantic.index import quantize_embedding
from warmfleet.response_cache.semantic.pairs import LabelledPair, read_pairs


@pytest.mark.parametrize(
    ("hits", "false_hits", "bound"), [(59, 0, 0.0495), (100, 5, 0.1023), (10, 9, 0.9949), (3, 3, 1)]
)
def test_upper_bound_matches_clopper_pearson(hits, false_hits, bound):
    assert OperatingPoint(0.9, hits, false_hits).upper_bound == pytest.approx(bound, abs=1e-4)


def test_parallel_scoring_keeps_order_and_scores():
    def embed(text):
        return quantize_embedding(np.random.default_rng(list(text.encode())).normal(size=16))

    pairs = [
        LabelledPair("Where is order 0?", f"Where is order {index}?", False) for index in range(99)
    ]
    assert list(score_pairs(pairs, embed)) == [score_pair(pair, embed) for pair in pairs]


def test_threshold_maximizes_hits_within_budget():
    groups = [(0.99, 30, 0), (0.95, 169, 1), (0.9, 20, 20), (0.0, 500, 0)]
    rows = [(score, same) for score, true, false in groups for same in [1] * true + [0] * false]
    points = compute_curve(
        [score for score, _ in rows], [LabelledPair("a", "b", same) for _, same in rows]
    )

    assert select_operating_point(points, 0.05) == OperatingPoint(0.95, 200, 1)
    assert select_operating_point(points, 0.2) == OperatingPoint(0.9, 240, 21)
    assert select_operating_point(points, 0.01) is None


@pytest.mark.parametrize(
    "text",
    [
        '{"a": "Hi, é?", "b": "Yo", "same": true}\n\n{"b": "B", "a": "A", "same": 0, "id": 2}\n',
        'sep=;\na; b; same\nHi, é?; "Yo"; 1.0\nA; B; 0.0\n',
        'a,b,same\n"Hi, é?",Yo,TRUE\n,,\nA,B,FALSE\n',
        "\nId;Same; A ;B;\n1;yes;Hi, é?;Yo;\n2;no;A;B;\n",
        "a\tb\tsame\nHi, é?\tYo\t1\nA\tB\t0",
    ],
)
def test_all_file_formats_parse_to_the_same_pairs(text):
    assert read_pairs(text) == [LabelledPair("Hi, é?", "Yo", True), LabelledPair("A", "B", False)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbfa,b,same\r\nA,B,yes\r\n\r\nA,B,maybe\r\n", "row 4: `same` must be one of"),
        (b"a,b,same\nA,,yes\n", "row 2: `a` and `b`"),
        (b"a,b,same\nHi, you,B,yes\n", "row 2 has more cells"),
        (b'a,b,same\nA,B,yes\n"A,B,yes\n', "row 3 is not valid CSV"),
        (b"first,second,label\n", "row 1 must name the columns"),
        (b'{"a": "A", "b": "B", "same": true}\n{"a"\n', "line 2 is not valid JSON"),
        (b'{"a": "A", "b": "B"}\n', "line 1: `same`"),
        (b"a,b,same\ncaf\xe9,B,yes\n", "save it as UTF-8"),
        (b"", "no pairs"),
    ],
)
def test_parse_error_names_the_row(tmp_path, data, message):
    (tmp_path / "pairs").write_bytes(data)

    result = CliRunner().invoke(
        main, ["calibrate", str(tmp_path / "pairs"), "--model", str(tmp_path)]
    )

    assert result.exit_code == 1
    assert message in result.stderr
