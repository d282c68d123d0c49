"""An exact law as text, as numbers and in files; and its command."""

import json
import math
import zipfile

import pytest
from command_line import as_json

import fedbias

LOGCOSH = {"a": 1, "tau": 0.5, "sigma": 1}


@pytest.fixture(scope="module")
def law():
    return fedbias.derive("scaffold", symbols=["server_step_size"])


def test_it_prints_factored(law):
    assert "γ²:      −σ² τ (H − 1)(5H − 1)/(12H a)\n" in repr(law)
    assert "could add to γ²/N², γ³/N and higher terms" in repr(law)
    assert " − (σ² τ (H − 1)(5H − 1)/(12H a)) γ² " in law.formula()
    floor = r"\frac{\sigma^{2} \tau \left(H - 1\right) \left(5 H - 1\right)}{12 H a} \gamma^{2}"
    assert f"- {floor}" in law.to_latex()
    assert r"\text{server\_step\_size}" in law.to_latex()


def test_it_evaluates_to_the_closed_form(law):
    for clients in (6, math.inf):
        found = law.evaluate(**LOGCOSH, gamma=0.05, N=clients, H=7, server_step_size=1)
        setting = {"step_size": 0.05, "clients": clients, "local_steps": 7}
        closed = fedbias.theory.bias(**setting, curvature=1, third_derivative=0.5, variance=1)
        assert found == pytest.approx(closed.total, rel=1e-14)
    with pytest.raises(fedbias.SettingError, match="needs a value for H, N, gamma, server_step"):
        law.evaluate(**LOGCOSH)
    with pytest.raises(fedbias.SettingError, match="step_order must be at most 2"):
        law.coefficient(3)


def test_it_is_saved_whole_and_shown_as_a_page(law, tmp_path):
    law.save(tmp_path / "law")
    again = fedbias.load(tmp_path / "law")
    assert (again.expression, again.conditions) == (law.expression, law.conditions)
    assert again.to_dict() == json.loads(json.dumps(law.to_dict()))
    fedbias.write_html(again, tmp_path / "law.html")
    assert "(H − 1)(5H − 1)" in (tmp_path / "law.html").read_text("utf-8")


@pytest.mark.parametrize("old", ['["Symbol", "tau"]', '"tau"', '"Mul"', '["Rational", -1, 12]'])
def test_text_in_a_file_is_never_run(law, tmp_path, old):
    law.save(tmp_path / "law")
    code = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with zipfile.ZipFile(tmp_path / "law") as archive:
        manifest = archive.read("fedbias.json").decode()
    assert old in manifest
    with zipfile.ZipFile(tmp_path / "edited", "w") as archive:
        archive.writestr("fedbias.json", manifest.replace(old, code))
    with pytest.raises(fedbias.StorageError, match="damaged"):
        fedbias.load(tmp_path / "edited")
    assert not (tmp_path / "ran").exists()


PLUGIN = """
import fedbias

@fedbias.register("damped_for_derive")
class Damped(fedbias.Algorithm):
    def __init__(self, share=0.5):
        super().__init__()
        self.share = share

    def forward(self, state, round_):
        return {"x": state["x"].lerp(round_.average(round_.descend(state["x"])), self.share)}
"""


def test_the_command_takes_a_plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    method = ["--plugin", str(tmp_path / "mine.py"), "--algorithm", "damped_for_derive"]
    saved = ["--output", str(tmp_path / "law")]
    result = as_json("derive --symbols share --local-steps 3", *method, *saved)
    terms = {(t["step_order"], t["client_order"]): t for t in result["terms"]}
    assert terms[1, 1]["coefficient"] == "-share*sigma**2*tau/(4*a**2)"
    assert str(fedbias.load(tmp_path / "law").drift) == "cov*gamma/a"
