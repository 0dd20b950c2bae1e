import gzip
import math
import re

import h5py
import numpy as np
import pytest

import fieldwise as fw
from fieldwise.io.models.float_parser import parse_floats
from tests.support.exact_factors import (
    enumerate_factor_energies,
    enumerate_model_energies,
    sample_factors,
)

# Variable 2 is isolated, and the second scope is not in ascending order.
PREAMBLE = "MARKOV\n3\n2 3 2\n2\n1 0\n2 1 0\n"
UAI = PREAMBLE + "\n2\n0.25 1e-05\n\n6\n1 2.5\n0 4\n5 .5\n"
with np.errstate(divide="ignore"):
    COSTS = -np.log([[0.25], [1e-5]] * np.array([[1, 0, 5], [2.5, 4, 0.5]]))[..., None] + [0, 0]


@pytest.fixture
def read_text_model(tmp_path):
    def read_text(text, name="model.uai", evidence=None):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        if evidence is not None:
            (tmp_path / "observed.evid").write_text(evidence)
        return fw.read_model(
            tmp_path / name, None if evidence is None else tmp_path / "observed.evid"
        )

    return read_text


def test_parse_floats_rounds_like_python():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=5000) * 10.0 ** rng.integers(-250, 250, 5000)).tolist()
    tokens = [
        *map(repr, values),
        *map("{:.6E}".format, values),
        "+1.",
        "-.5",
        "007",
        "-Inf",
        "0e999",
    ]
    numbers, is_complete = parse_floats(" ".join(tokens).encode() + b"\n")
    assert is_complete
    assert numbers.tolist() == list(map(float, tokens))


@pytest.mark.parametrize(
    "token", ["1,5", "1e", "e5", ".", "-", "1.2.3", "nan", "infi", "0x1", "1-2"]
)
def test_parse_floats_stops_at_invalid_token(token):
    numbers, is_complete = parse_floats(f"1 {token} 2 ".encode())
    assert (numbers.tolist(), is_complete) == ([1], False)


@pytest.mark.parametrize(
    "text",
    [
        UAI,
        UAI.replace("\n", "\r\n"),
        UAI.replace("\n", "\r"),
        "# A model\n" + UAI.replace("\n2\n1 0", "\n2# 3 factors?\n#\n1 0") + "# end",
        "\n " + UAI.replace("\n", " ").replace(" ", " \t\xa0").strip(),
        "\ufeff" + UAI.replace("MARKOV", "BAYES").replace("1e-05", "1.0E-005"),
    ],
)
def test_read_uai_accepts_whitespace_and_encoding_variants(read_text_model, text):
    np.testing.assert_allclose(enumerate_model_energies(read_text_model(text)), COSTS)


def test_read_uai_joins_tokens_across_blocks(read_text_model):
    entries = np.random.default_rng(0).random(120_000)
    text = f"MARKOV 1 {len(entries)} 1 1 0 {len(entries)}\n" + "\n".join(map(str, entries))
    np.testing.assert_array_equal(
        read_text_model(text, "m.LG").factors.unary.values[:120_000], -entries
    )
    with pytest.raises(fw.FieldwiseError, match="line 120002, 'x' is not"):
        read_text_model(text + "\nx")


def test_read_uai_keeps_logarithms_beyond_float_range(read_text_model):
    costs = enumerate_model_energies(read_text_model("MARKOV 1 3 1 1 0 3 2e-400 1E+1000 0"))
    np.testing.assert_allclose(
        costs, [400 * math.log(10) - math.log(2), -1000 * math.log(10), np.inf]
    )


@pytest.mark.parametrize(
    ("text", "observations"),
    [
        ("0", {}),
        ("1\n0\n", {}),
        ("1 1 2", {1: 2}),
        ("1\n1 1 2", {1: 2}),
        ("2\r\n1 2\r\n0 1\r\n", {0: 1, 1: 2}),
        ("1\n2 1 2 0 1", {0: 1, 1: 2}),
    ],
)
def test_read_evidence_accepts_both_layouts(read_text_model, text, observations):
    expected, index = (
        np.full(COSTS.shape, np.inf),
        tuple(observations.get(i, slice(None)) for i in range(3)),
    )
    expected[index] = COSTS[index]
    np.testing.assert_allclose(
        enumerate_model_energies(read_text_model(UAI, evidence=text)), expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("2 0 1 1", "ends on line 1, within the 2 observations"),
        ("2\n1 0 1\n1 0 0", "line 3, '0' follows the 2 observations. Keep one sample"),
        ("2 0 1 0 0", "two different labels"),
        ("1 0 0.5", "'0.5' is no variable or label"),
        ("1 7 0", "variable 7, but variables run from 0 to 2"),
    ],
)
def test_read_evidence_rejects_invalid_file(read_text_model, text, message):
    with pytest.raises(fw.FieldwiseError, match=f"observed.evid: .*{message}"):
        read_text_model(UAI, evidence=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "begins with ''"),
        (UAI[7:], "begins with '3'"),
        (UAI[:-6], "ends on line 13, within the table of factor 1"),
        (PREAMBLE[:-3], "within the scope of factor 1"),
        (UAI + "1 1", "line 15, '1' follows the last table"),
        (UAI.replace("2.5", "2,5"), "line 12, '2,5' is not a number"),
        (UAI.replace("2.5", "-2.5"), "line 12, '-2.5' is negative. If the tables hold logarithms"),
        (UAI.replace("2.5", "inf"), "'inf' is too large"),
        (UAI.replace("\n6\n", "\n1000000000000\n"), "line 11, '1000000000000' should be 6"),
        (UAI.replace("2 1 0", "2 1 3"), "factor 1 is on variable 3"),
        (UAI.replace("2 1 0", "2 1 1"), "factor 1 names variable 1 twice"),
        ("MARKOV 1000000000000", "line 1, '1000000000000' is the number of variables, past"),
        ("MARKOV 1 2 1000000000000", "is the number of factors, past the limit"),
        ("MARKOV 3 10000 10000 10000 1 3 0 1 2 1e12", "table of factor 0 would be 1e+12"),
        ("MARKOV 1" + " " * 2**22, "over 256 characters per number"),
    ],
    ids=range(15),
)
def test_read_uai_rejects_invalid_file(read_text_model, text, message):
    with pytest.raises(fw.FieldwiseError, match=f"model.uai: .*{re.escape(message)}"):
        read_text_model(text)


def test_read_model_rejects_suffix_that_mismatches_contents(read_text_model):
    with pytest.raises(fw.FieldwiseError, match=r"must end in \.uai"):
        read_text_model(UAI, "model.txt")
    with pytest.raises(fw.FieldwiseError, match="decompression failed"):
        read_text_model(gzip.compress(UAI.encode())[:-9], "model.uai.gz")
    with pytest.raises(fw.FieldwiseError, match="not an HDF5 model"):
        read_text_model(UAI, "model.h5")


@pytest.mark.parametrize("name", ["m.uai", "m.UAI.gz", "m.LG", "m.lg.xz", "m.uai.bz2", "m.h5"])
@pytest.mark.parametrize("style", ["real", "ties", "hard", "wild"])
def test_write_model_round_trips(tmp_path, name, style):
    for seed in range(3):
        n_labels, factors = sample_factors(np.random.default_rng(seed), style)
        fw.write_model(fw.FactorGraph(n_labels, factors), tmp_path / name)
        actual, tolerance = (
            enumerate_model_energies(fw.read_model(tmp_path / name)),
            1e-5 * (style == "wild"),
        )
        np.testing.assert_allclose(
            actual, enumerate_factor_energies(n_labels, factors), 1e-13, tolerance + 1e-13
        )
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("level", [1000, -1000, 1e9, np.inf])
def test_write_uai_neither_underflows_nor_overflows(tmp_path, level):
    factors = [
        ((0,), min(level, 1e9) + np.array([0.5, 1])),
        ((0, 1), level + np.array([[0, 1], [2, 900]])),
    ]
    fw.write_model(fw.FactorGraph([2, 2], factors, constant=level), tmp_path / "m.uai")
    actual = enumerate_model_energies(fw.read_model(tmp_path / "m.uai"))
    np.testing.assert_allclose(
        actual, enumerate_factor_energies([2, 2], factors) + level, rtol=1e-14
    )


@pytest.mark.parametrize("name", ["m.uai", "m.LG", "m.h5"])
@pytest.mark.parametrize(
    "pairwise",
    [
        fw.Potts(3),
        fw.TruncatedLinear(0.3, 2.5),
        fw.TruncatedQuadratic(2, 5),
        np.arange(25).reshape(5, 5) % 7,
    ],
    ids=["potts", "linear", "quadratic", "table"],
)
def test_read_model_recovers_grid_and_shared_term(tmp_path, name, pairwise):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 4, (15, 20)), rng.integers(1, 4, (16, 19))
    grid = fw.GridModel(rng.integers(0, 20, (16, 20, 5)), pairwise, weights)
    fw.write_model(grid, tmp_path / name)
    model, labels = fw.read_model(tmp_path / name), rng.integers(0, 5, (16, 20))
    assert (model.grid_shape, model.graph.kind) == ((16, 20), grid.graph.kind)
    assert model.energy(labels.ravel()) == pytest.approx(grid.energy(labels), rel=1e-14)


def test_read_model_keeps_small_deviation_from_shared_term(tmp_path):
    tables = np.tile(1 - np.eye(3), (300, 1, 1))
    tables[299, 2, 1] += 1e-12
    chain = fw.GraphModel(np.zeros((301, 3)), np.arange(300)[:, None] + [0, 1], tables)
    fw.write_model(chain, tmp_path / "m.LG")
    assert fw.read_model(tmp_path / "m.LG").energy([2] * 300 + [1]) == 1 + 1e-12


@pytest.mark.parametrize("suffix", ["uai", "LG"])
@pytest.mark.parametrize("seed", range(4))
def test_write_model_output_has_same_minimum_in_toulbar2(tmp_path, seed, suffix):
    toulbar2 = pytest.importorskip("pytoulbar2")
    n_labels, factors = sample_factors(
        np.random.default_rng(seed), ["real", "hard"][seed % 2], 6, 3
    )
    factors.append(((0, 1), np.random.default_rng(0).random(n_labels[:2]) + 1000))
    model, path = fw.FactorGraph(n_labels, factors), tmp_path / f"m.{suffix}"
    fw.write_model(model, path)
    problem = toulbar2.CFN(resolution=7)
    problem.Read(str(path))
    assert model.energy(problem.Solve()[0]) == pytest.approx(
        enumerate_factor_energies(n_labels, factors).min(), abs=1e-5
    )


def write_opengm(path, group="gm", **changes):
    """Write a model with one function of each type, on variables of 2, 3 and 2 labels."""
    arrays = {
        "header": [2, 0, 3, 5, 6, 16006, 1, 16011, 0, 16000, 1, 16007, 1, 16003, 1, 16005, 1, 0],
        "numbers-of-states": [2, 3, 2],
        "factors": [0, 0, 2, 0, 2, 0, 2, 2, 0, 1, 0, 3, 3, 0, 1, 2, 0, 4, 2, 1, 2, 0, 5, 2, 0, 1],
        "function-id-16006/indices": [2, 2],
        "function-id-16006/values": [1.0, 0.25],
        "function-id-16000/indices": [2, 2, 3],
        "function-id-16000/values": [0.0, 1, 10, 11, 20, 21],
        "function-id-16007/indices": [3, 2, 3, 2],
        "function-id-16007/values": [-1.0, 7],
        "function-id-16003/indices": [3, 2],
        "function-id-16003/values": [1.5, 100],
        "function-id-16005/indices": [2, 3],
        "function-id-16005/values": [3.0, 1000],
    }
    with h5py.File(path, "a") as file:
        for name, values in (arrays | changes).items():
            if values is not None:
                file[f"{group}/{name}"] = values
    return path


def test_read_opengm_evaluates_each_function_type(tmp_path):
    a, b, c = np.indices((2, 3, 2))
    expected = np.where(a == c, 1, 0.25) + a + 10 * b + np.where((a == b) & (b == c), -1, 7)
    expected += 100 * np.minimum(abs(b - c), 1.5) + 1000 * np.minimum((a - b) ** 2, 3)
    path = write_opengm(tmp_path / "m.h5", "first")
    np.testing.assert_array_equal(enumerate_model_energies(fw.read_model(path)), expected)
    write_opengm(path, "second", **{"function-id-16006/values": [np.inf, 0.25]})
    with pytest.raises(fw.FieldwiseError, match="group="):
        fw.read_model(path)
    expected[a == c] = np.inf
    np.testing.assert_array_equal(
        enumerate_model_energies(fw.read_model(path, group="second")), expected
    )


def test_write_opengm_sorts_scopes_and_shares_functions(tmp_path):
    pairs, table = [[1, 0], [2, 1], [0, 2]], np.array([[0, 1], [2, 3]])
    fw.write_model(
        fw.FactorGraph([2] * 3, [(pairs, table), (pairs, fw.Potts(2))]), tmp_path / "m.h5"
    )
    with h5py.File(tmp_path / "m.h5") as file:
        assert file["gm/header"][:].tolist() == [2, 0, 3, 9, 2, 16000, 5, 16006, 1, 1]
        assert file["gm/factors"][12:22].tolist() == [4, 0, 2, 0, 1, 4, 0, 2, 1, 2]
        assert file["gm/function-id-16000/values"][6:].tolist() == [0, 2, 1, 3, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": [2, 0, 3, 5, 1, 16011, 1, 1]}, "PottsGFunction"),
        ({"header": [3, 0, 3, 5, 0]}, "format 2.0"),
        ({"factors": None}, "no 'factors'"),
        ({"factors": [0, 0, 10**12]}, "is invalid at entry 0"),
        ({"factors": h5py.ExternalLink("other.h5", "gm/factors")}, "no 'factors'"),
        ({"numbers-of-states": [2, 3, 3]}, "factor 0 does not fit"),
        ({"function-id-16000/indices": [2, 10**6, 10**6]}, "needs 1,000,000,000,000"),
        ({"function-id-16006/values": [np.nan, 0]}, "holds nan"),
        ({"function-id-16007/indices": [3, 10**4, 10**4, 10**4]}, "limit of 2.24"),
    ],
)
def test_read_opengm_rejects_invalid_file(tmp_path, changes, message):
    with pytest.raises(fw.FieldwiseError, match=f"m.h5: .*{message}"):
        fw.read_model(write_opengm(tmp_path / "m.h5", **changes))


def test_read_opengm_rejects_oversized_dataset_before_allocating(tmp_path):
    with h5py.File(write_opengm(tmp_path / "m.h5", factors=None), "a") as file:
        file.create_dataset("gm/factors", (10**12,), np.uint64, chunks=True)
    with pytest.raises(fw.TooLargeError, match=r"'factors' would be 1e\+12"):
        fw.read_model(tmp_path / "m.h5")


def test_write_model_keeps_old_file_on_error(tmp_path):
    (tmp_path / "m.uai").write_text("kept")
    with pytest.raises(fw.FieldwiseError, match=r"Write \.h5"):
        fw.write_model(fw.FactorGraph([40_000] * 2, [((0, 1), fw.Potts())]), tmp_path / "m.uai")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_read_uai_skips_comment_across_blocks(read_text_model):
    text = UAI.replace("\n6\n", "\n# " + "7 " * 2**19 + "\n6\n")
    np.testing.assert_allclose(enumerate_model_energies(read_text_model(text)), COSTS)


def test_read_model_with_forbidden_evidence_is_infeasible(read_text_model):
    model = read_text_model(UAI.replace("0.25", "0"), evidence="1 0 0")
    assert (enumerate_model_energies(model) == np.inf).all()


def test_write_opengm_replaces_only_its_own_group(tmp_path):
    path = write_opengm(tmp_path / "m.h5", "first")
    expected = enumerate_model_energies(fw.read_model(path))
    with h5py.File(path, "a") as file:
        file["notes"], file.attrs["version"] = [1, 2], 3
    for count in (3, 2):
        fw.write_model(fw.FactorGraph([count]), path, group="models/second")
    for group in ("notes", "models", "/"):
        with pytest.raises(fw.FieldwiseError, match="group"):
            fw.write_model(fw.FactorGraph([2]), path, group=group)
    np.testing.assert_array_equal(
        enumerate_model_energies(fw.read_model(path, group="first")), expected
    )
    assert fw.read_model(path, group="models/second").n_labels.tolist() == [2]
    with h5py.File(path) as file:
        assert (file["notes"][:].tolist(), file.attrs["version"]) == ([1, 2], 3)
