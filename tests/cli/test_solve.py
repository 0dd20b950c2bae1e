import json
import math
from pathlib import Path

import numpy as np
import pytest

# P(a) P(b | a) P(c | a, b), so that the evidence has a probability that is known.
PRIOR, SECOND = np.array([0.25, 0.75]), np.array([[0.5, 0.5], [0.9, 0.1]])
THIRD = np.array([[[1, 0, 0], [0.2, 0.3, 0.5]], [[0.6, 0.4, 0], [0.1, 0.1, 0.8]]])
JOINT = (PRIOR[:, None] * SECOND)[..., None] * THIRD


@pytest.fixture(autouse=True)
def write_files(run):
    entries = " ".join(map(str, JOINT.ravel()))
    Path("net.uai").write_text(f"MARKOV 3 2 2 3 1 3 0 1 2 12 {entries}")
    Path("observed.evid").write_text("1 2 2")
    Path("impossible.evid").write_text("2 1 0 2 2")


def test_solve_prints_each_task_in_uai_format(run):
    assert run("solve net.uai").stdout == "MAP\n3 1 0 0\n"
    assert run("solve net.uai --evidence observed.evid").stdout == "MAP\n3 0 1 2\n"
    title, value = run("solve net.uai --task PR --evidence observed.evid").stdout.split()
    assert (title, float(value)) == ("PR", pytest.approx(math.log10(0.1225)))
    title, *tokens = run("solve net.uai --task mar --evidence observed.evid").stdout.split()
    expected = [3, 2, 0.0625 / 0.1225, 0.06 / 0.1225, 2, 0, 1, 3, 0, 0, 1]
    assert (title, list(map(float, tokens))) == ("MAR", pytest.approx(expected))


def test_solve_json_has_result_fields(run):
    fields = {
        task: json.loads(run(f"solve net.uai --json --task {task}").stdout)
        for task in ("map", "mar", "pr")
    }
    assert (fields["map"]["labels"], fields["map"]["status"]) == ([1, 0, 0], "optimal")
    assert fields["map"]["lower_bound"] == pytest.approx(-math.log(JOINT.max()))
    assert fields["mar"]["marginals"][2] == pytest.approx(JOINT.sum(axis=(0, 1)))
    assert [fields["pr"]["lower"], fields["pr"]["upper"]] == pytest.approx([0, 0], abs=1e-12)


def test_solve_pr_is_exact_by_default_and_bracketed_by_bp(run):
    Path("loop.uai").write_text("MARKOV 3 2 2 2 3 2 0 1 2 1 2 2 0 2" + " 4 2 1 1 2" * 3)
    fields = json.loads(run("solve loop.uai --task pr --method bp --json").stdout)
    assert fields["lower"] < fields["log_z"] < fields["upper"]
    assert fields["log_z"] == pytest.approx(math.log(28), abs=0.05)
    assert not fields["exact"]
    assert "Not proved exact" in run("solve loop.uai --task mar --method bp").stderr
    fields = json.loads(run("solve loop.uai --task pr --json").stdout)
    assert (fields["log_z"], fields["exact"]) == (pytest.approx(math.log(28)), True)


@pytest.mark.parametrize("options", ["--time-limit 60", "--method elimination", "--method trws"])
def test_solve_mpe_prints_its_own_header(run, options):
    result = run(f"solve net.uai --task mpe {options}")
    assert result.stdout == "MPE\n3 1 0 0\n"
    assert "Exact, by" in result.stderr


@pytest.mark.parametrize("method", ["auto", "elimination", "bp"])
def test_solve_mar_is_exact_on_a_tree_by_each_method(run, method):
    fields = json.loads(run(f"solve net.uai --task mar --method {method} --json").stdout)
    assert (fields["exact"], fields["labels"]) == (True, [1, 0, 0])
    assert fields["marginals"][0] == pytest.approx(PRIOR)


@pytest.mark.parametrize(
    "options", ["--method bp", "--task mar --method trws", "--method elimination --time-limit 1"]
)
def test_solve_rejects_incompatible_options(run, options):
    assert "--method" in run(f"solve net.uai {options}", succeeds=False).stderr


def test_solve_pr_is_zero_for_evidence_that_a_unary_table_forbids(run):
    Path("unary.uai").write_text("MARKOV 3 2 2 3 1 1 2 3 1 1 0")
    assert run("solve unary.uai --evidence observed.evid --task pr").stdout == "PR\n-inf\n"


def test_solve_reports_impossible_evidence(run, run_rejected):
    assert "forbids every labeling" in run_rejected(
        "solve net.uai --evidence impossible.evid -o out"
    )
    assert "forbid" in run_rejected("solve net.uai --evidence impossible.evid --task mar")
    assert run("solve net.uai --evidence impossible.evid --task pr").stdout == "PR\n-inf\n"
    fields = json.loads(run("solve net.uai --evidence impossible.evid --json").stdout)
    assert (fields["energy"], fields["status"]) == (None, "infeasible")


def test_convert_preserves_solution(run):
    run("convert net.uai net.h5 --evidence observed.evid")
    run("convert net.h5 net.LG.xz")
    assert run("solve net.LG.xz -o answer.MAP").stdout == ""
    assert Path("answer.MAP").read_text() == "MAP\n3 0 1 2\n"


def test_commands_change_no_file_on_error(run, run_rejected):
    Path("cut.uai").write_text("MARKOV 3 2 2")
    Path("old.h5").write_text("kept")
    assert "cut.uai: the file ends on line 1" in run_rejected("convert cut.uai old.h5 --force")
    assert "--force" in run_rejected("convert net.uai old.h5")
    assert "--force" in run_rejected("solve net.uai -o old.h5")
    assert "is an input" in run_rejected("convert net.uai net.uai --force")
    assert "is an input" in run_rejected(
        "solve net.uai --evidence observed.evid -o observed.evid --force"
    )
    assert "must end in" in run_rejected("convert net.uai net.wcsp")
