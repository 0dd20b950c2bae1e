"""UAI files in the table orders of pgmpy 1.1 and pyAgrum 3."""

import numpy as np
import pytest

import fieldwise as fw

N_LABELS = (2, 3, 4, 2)
SCOPES = [(0,), (1,), (2,), (2, 0, 1, 3)]
TABLES = [
    np.random.default_rng(0).dirichlet(np.ones(N_LABELS[child]), [N_LABELS[i] for i in parents])
    for *parents, child in SCOPES
]
JOINT = np.einsum("a,b,c,cabd->abcd", *TABLES)


def format_bayes(tables, scopes=SCOPES, n_labels=N_LABELS, comment=""):
    """Return a BAYES file in the line layout of pgmpy."""
    lines = ["BAYES", len(n_labels), " ".join(map(str, n_labels)), len(scopes)]
    lines += [" ".join(map(str, [len(scope), *scope])) + comment for scope in scopes] + [""]
    for table in tables:
        lines += [table.size, " ".join(map(str, table.ravel()))]
    return "\n".join(map(str, lines))


@pytest.fixture
def read_joint(tmp_path):
    def read(text, **options):
        (tmp_path / "model.uai").write_text(text)
        model = fw.read_model(tmp_path / "model.uai", **options)
        energies = [model.energy(labels) for labels in np.ndindex(*model.n_labels)]
        return np.exp(-np.reshape(energies, model.n_labels))

    return read


@pytest.mark.parametrize("decimals", [2, 17])
@pytest.mark.checked
def test_read_model_detects_standard_and_pgmpy_order(read_joint, decimals):
    tables = [table.round(decimals) for table in TABLES]
    expected = np.einsum("a,b,c,cabd->abcd", *tables)
    np.testing.assert_allclose(read_joint(format_bayes(tables)), expected)
    np.testing.assert_allclose(read_joint(format_bayes([table.T for table in tables])), expected)


def test_read_model_keeps_standard_order_of_unnormalized_tables(read_joint):
    np.testing.assert_allclose(read_joint(format_bayes([*TABLES[:3], 2 * TABLES[3]])), 2 * JOINT)


def test_read_model_rejects_pgmpy_layout_that_fits_both_orders(read_joint):
    shift = np.roll(np.eye(3), 1, axis=1)
    text = format_bayes([np.full(3, 1 / 3), shift.T], [(0,), (0, 1)], (3, 3))
    with pytest.raises(fw.FieldwiseError, match='table_order="pgmpy"'):
        read_joint(text)
    np.testing.assert_allclose(read_joint(text, table_order="pgmpy"), shift / 3)
    np.testing.assert_allclose(read_joint(text + "\n"), shift.T / 3)


def test_read_model_needs_table_order_for_pyagrum_bayes_file(read_joint):
    text = format_bayes([*TABLES[:3], TABLES[3].transpose(2, 1, 0, 3)], comment="   # name")
    with pytest.raises(fw.FieldwiseError, match='table_order="pyagrum"'):
        read_joint(text)
    np.testing.assert_allclose(read_joint(text, table_order="pyagrum"), JOINT)
    commented = format_bayes(TABLES, comment=" # name")
    np.testing.assert_allclose(read_joint(commented, table_order="standard"), JOINT)


def test_read_model_follows_axis_comments_of_pyagrum_markov_file(read_joint):
    table = 1.0 + np.arange(24).reshape(2, 3, 4)
    entries = " ".join(map(str, table.transpose(1, 0, 2).ravel()))
    text = f"MARKOV\n3 # nbr Nodes\n2 3 4\n1 # nbr Factors \n3 0 2 1\n24 # {{2, 0, 1}}\n{entries}"
    np.testing.assert_allclose(read_joint(text), table)
    with pytest.raises(fw.FieldwiseError, match="do not match the scopes"):
        read_joint(text.replace("{2, 0, 1}", "{2, 0, 0}"))
