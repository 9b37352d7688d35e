"""``tinygrad-rl exercise``, and ``explain --without-answers``."""

import math
import re
import shutil
import subprocess

import pytest

from tinygrad_rl.cli.entry_point import main


def write(folder, options=""):
    assert main(["exercise", "--out", str(folder), *options.split()]) == 0
    return {file.name: file.read_text() for file in sorted(folder.iterdir())}


def givens(page):
    found = re.findall(r"([wby])_\{(\d+)\}\\text\{ = \}\{?(-?[\d.]+)", page)
    return {letter + place: float(value) for letter, place, value in found}


def test_each_key_has_what_a_student_gets_from_the_printed_numbers(tmp_path):
    pages = write(tmp_path, "--variants 6 --activation relu")
    slopes = []
    for k in range(1, 7):
        exercise, key = pages[f"exercise-0{k}.tex"], pages[f"key-0{k}.tex"]
        x = givens(exercise)
        assert len(x) == 11 and all(math.isclose(v * 10, round(v * 10)) for v in x.values())
        assert x["w111"] * x["y01"] + x["w121"] * x["y02"] + x["b11"] > 0.001  # the unit is alive
        slopes.append(x["w211"] * x["y01"])
        assert float(re.search(r"backprop \$(\S+)\$", key)[1]) == pytest.approx(slopes[-1])
        assert "backprop" not in exercise
    assert all(slopes) and len({str(givens(page)) for page in pages.values()}) == 6


def test_a_seed_gives_the_same_variants_however_many_are_asked_for(tmp_path):
    two = write(tmp_path / "two", "--variants 2 --seed 5")
    assert write(tmp_path / "one", "--seed 5").items() <= two.items()
    other = write(tmp_path / "other", "--seed 6")
    assert givens(other["exercise-01.tex"]) != givens(two["exercise-01.tex"])


def test_no_step_raises_the_loss(tmp_path):
    pages = write(tmp_path, "--variants 10 --activation relu --sheet")
    losses = re.findall(r"^L &= ([\d.]+) .*it was \$([\d.]+)\$", "".join(pages.values()), re.M)
    assert len(losses) == 10
    assert all(float(after) < float(before) for after, before in losses)


def test_numbers_that_are_typed_stay(tmp_path):
    x = givens(write(tmp_path, "--input 3,4 w_211")["exercise-01.tex"])
    assert (x["y01"], x["y02"]) == (3, 4)


def test_the_key_has_a_row_for_each_weight_that_is_asked_for(tmp_path):
    pages = write(tmp_path, "--layers 4,5,2 --activation tanh --sheet").values()
    rows = [set(re.findall(r"(?m)^([wb]_\{\d+\}) & ", page)) for page in pages]
    assert rows[0] == rows[1] and len(rows[0]) == 37


def test_no_file_is_replaced_unasked(tmp_path, capsys):
    (tmp_path / "key-02.tex").write_text("mine")
    assert main(["exercise", "--out", str(tmp_path), "--variants", "2"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert write(tmp_path, "--variants 2 --overwrite")["key-02.tex"] != "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [("--layers 1,1 --activation step", "about 0"), ("--layers 20,20,1", "smaller --layers")],
)
def test_an_exercise_that_cannot_be_set_writes_nothing(tmp_path, capsys, options, message):
    assert main(["exercise", "--out", str(tmp_path / "out"), *options.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("options", ["--sheet --momentum 0.5", "--matrix --terminated"])
def test_an_exercise_compiles_and_fits_its_page(tmp_path, options):
    write(tmp_path, options)
    command = ["pdflatex", "-interaction=nonstopmode", "exercise-01.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"Overfull" not in log


def test_explain_hides_the_answers_in_its_text_and_its_picture(tmp_path, capsys):
    file = tmp_path / "q.svg"
    assert main(["explain", "--sheet", "--without-answers", "--draw", str(file)]) == 0
    for text in (capsys.readouterr().out, file.read_text()):
        assert "________" in text and "= 0.7" in text
        assert not re.search(r"0\.5926|0\.03808|0\.3215|1\.72\b", text)
