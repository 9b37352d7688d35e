import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tinygrad_rl import rl
from tinygrad_rl.cli import main

COMMAND = [sys.executable, "-m", "tinygrad_rl", "explain"]


@pytest.fixture
def explain(capsys):
    def run(*words):
        status = main(["explain", *map(str, words)])
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        status = main(["explain", *map(str, words)])
        out, err = capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1)
        return err

    return run


def test_the_default_is_the_lectures_example(explain):
    assert "          = σ'(z_21) · w_211 · σ'(z_11) · y_01\n" in explain()
    exact = explain("--digits", 13)
    for figure in ("Q = y_21 = 0.592641211847", "= 0.038082034024", "-1.127358788153"):
        assert figure in exact
    assert float(exact.split()[-1]) == pytest.approx(0.321466057864, abs=1e-12)


def test_wierings_delta_has_the_other_sign_and_gives_the_same_weight(explain):
    text = explain("--notation", "Wiering")
    assert "δ = r + γ·max Q′ − Q = 1 + 0.9·0.8 − 0.5926 = 1.127" in text
    assert text.endswith("= 0.3215\n")


def test_the_experience_can_be_changed(explain):
    assert "δ = Q − r = 0.5926 − 2 = -1.407" in explain("--reward", 2, "--terminated")
    assert "max Q′ = 0.5926" in explain("--next-input", "1,0.5")
    assert "0.5926 − (-0.001) − 0.5·(-2)" in explain(
        "--reward", "-1e-3", "--discount", 0.5, "--next-q", -2
    )


def test_momentum_carries_a_share_of_the_first_step(explain):
    text = explain("--momentum", 0.9, "--after", 1, "--sheet")
    assert f" + {0.9 * 0.021466057864:.4g}\n" in text
    assert len(re.findall(r"(?m)^  [wb]_\d+  ", text)) == 9


@pytest.mark.parametrize(
    "words",
    [
        ["w211", "--layers", "2-3-1", "--input", "-1, 0.5"],
        ["--layers", "2", "3", "1", "--input", "[-1", "0.5]", "w_211"],
        ["--input=-1;.5", "--layers", "[2, 3, 1]", "w_2_1_1"],
        ["--input", "−1", "5e-1", "--layers", "2x3x1", "w₂₁₁"],
    ],
)
def test_arguments_can_be_typed_in_many_ways(explain, words):
    assert explain(*words) == explain("w_211", "--layers", "2,3,1", "--input", "-1,0.5")


def test_a_wide_network_gets_the_recursion_and_a_seed_its_own_weights(explain):
    words = ("--layers", "4,64,64,2", "--activation", "tanh", "--output", 2, "--paths", 2)
    assert "δ_2j = tanh'(z_2j) · w_3j2 · δ_32" in explain(*words)
    assert "64 paths. The 2 largest" in explain(*words)
    assert explain(*words, "--seed", 1) == explain(*words, "--seed", 1) != explain(*words)


def test_an_input_is_derived_and_not_updated(explain):
    assert "∂Q/∂y_01" in explain("y_01") and "←" not in explain("y_01")


def test_diagnose_reports_findings_or_none(explain):
    assert "Diagnosis: no findings." in explain("--diagnose")
    assert "non_finite" in explain(
        "--diagnose", "--activation", "linear", "--after", 50, "--lr", 1e9
    )


def test_ascii_and_latex(explain):
    assert explain("--ascii", "--sheet").isascii()
    latex = explain("--latex")
    assert latex.startswith("\\documentclass") and r"\frac{\partial Q}{\partial w_{111}}" in latex


@pytest.mark.parametrize("view", ["neurons", "ops"])
@pytest.mark.parametrize(
    ("suffix", "mark"),
    [
        ("svg", b"<svg"),
        ("png", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
        ("html", b"<!"),
    ],
)
def test_draw_writes_each_format(explain, tmp_path, view, suffix, mark):
    path = tmp_path / f"q.{suffix}"
    assert "0.03808" in explain("--draw", path, "--view", view, "--diagnose")
    assert path.read_bytes().startswith(mark)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("w_311", "w_111 to w_122"),
        ("--layers 2", "two or more"),
        ("--layers 2,0,1", "from 1 up"),
        ("--layers 2,,1", "from 1 up"),
        ("--layers 2.5,1", "whole numbers"),
        ("--layers 99999,99999,1", "20,000,000 weights"),
        ("--input 1,2,3", "2 inputs, and got 3"),
        ("--input 1,nan", "finite numbers"),
        ("--activation swishy", "sigmoid"),
        ("--seed -1", "--seed"),
        ("--seed x", "--seed"),
        ("--output 2", "from 1 to 1"),
        ("--action 0", "--checkpoint"),
        ("--lr -1", "lr"),
        ("--discount 2", "discount"),
        ("--reward inf", "--reward"),
        ("--digits 0", "digits"),
        ("--paths 0", "paths"),
        ("--after -1", "--after"),
        ("--ascii --latex", "not allowed"),
        ("--view ops", "--draw"),
        ("--draw q.gif", ".svg"),
        ("--checkpoint nowhere", "nowhere"),
        ("--wat", "--wat"),
    ],
)
def test_bad_input_is_one_line_and_status_2(refusal, words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*words.split())


def test_a_checkpoint_is_explained_in_a_given_state_or_its_last(explain, refusal, tmp_path):
    agent, path = rl.DQN("CartPole-v1", seed=0, jit=False), tmp_path / "agent.safetensors"
    agent.learn(40)
    agent.save(path)
    state = np.array([0.1, 0, -0.02, 0], np.float32)
    given = ("--checkpoint", path, "--state", "0.1,0,-0.02,0")

    text = explain(*given, "--action", 1, "b_32")
    assert f" = {agent.q(state, 1).item():.4g}\n" in text and "←" not in text
    assert f"action {agent.act(state)}, the greedy one" in " ".join(explain(*given).split())
    assert explain(*given).count("✓") == 2
    assert "δ = Q − r = " in explain(*given, "--reward", 1, "--terminated")
    assert "reward r = 1" in explain("--checkpoint", path)
    assert re.search(r"\b4\b.*\b2\b", refusal("--checkpoint", path, "--state", "1,2"))
    assert "from 0 to 1" in refusal(*given, "--action", 2)
    assert "--next-q" in refusal(*given, "--reward", 1)
    assert "--reward" in refusal(*given, "--sheet")
    assert "--layers" in refusal(*given, "--layers", "2,1")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_console_without_the_symbols_gets_ascii(encoding):
    environment = {**os.environ, "PYTHONIOENCODING": encoding}
    run = subprocess.run([*COMMAND, "--sheet"], env=environment, capture_output=True, check=True)
    assert "sigma'(z_21) * w_211" in run.stdout.decode("ascii")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run(COMMAND, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (0, b"")


def test_no_command_prints_help(capsys):
    assert main([]) == 0
    assert re.search(r"explain +derive the gradient of one weight", capsys.readouterr().out)


def test_the_manuals_commands_run_and_print_what_it_shows(explain, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    assert f"$ tinygrad-rl explain\n{explain()}```" in page
    commands = re.findall(r"(?m)^tinygrad-rl explain (?!.*--checkpoint)([^>\n]*)", page)
    assert len(commands) == 7
    for command in commands:
        assert "finite differences" in explain(*command.split())


def test_your_own_weights_go_layer_by_layer_and_row_by_row(explain, refusal):
    own = explain(
        "--weights", "[[.3, -.2], [.5, .4]]", ".7", "-.6", "--biases", ".1,-.1,.2", "b_11"
    )
    assert own.split("\n", 1)[1] == explain("b_11").split("\n", 1)[1]
    assert "z_11 = w_111·y_01 + w_121·y_02 + b_11 = 2·1 + 4·0.5 + 0 = 4" in explain(
        "--layers", "2,1", "--weights", "2,4"
    )
    assert "needs 6 numbers" in refusal("--weights", "1,2")


def test_a_missing_standard_output_is_no_error(monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    assert main(["explain"]) == 0


def test_a_whole_tensor_is_derived_in_matrix_form(explain, refusal):
    assert "∂L/∂w_1 = y_0 ⊗ δ_1" in explain("w_1")
    assert "∂L/∂b_2" not in explain("w_1")
    assert "∂L/∂b_2 = δ_2" in explain("--matrix", "--sheet", "--diagnose")
    assert "δ^2 ⊗ a^1" in explain("--matrix", "--notation", "nielsen")
    assert "w_1, b_1" in refusal("w_111", "--matrix")


def test_the_printed_code_runs_by_itself(explain, refusal):
    scope = {}
    exec(explain("--code", "--layers", "2,1", "--activation", "linear"), scope)
    found = scope["gradients"](np.ones((2, 1)), np.zeros(1), np.array([1.0, 2.0]), target=1.0)
    assert found["w_1"].tolist() == [[2.0], [4.0]]  # (Q − target) · x
    assert "--matrix" in refusal("--code", "--latex")
