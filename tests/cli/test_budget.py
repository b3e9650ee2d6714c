from quantize_tool.training import budget
from quantize_tool.training.settings import Settings


class TestBudget:
    LINE = "convert model.pt --data train.npz --epochs 0 --json --max-drop"

    def test_layers_are_raised_until_it_is_met(self, command):
        result = command(f"{self.LINE} 1.5 --val-data test.npz").json
        assert result["quality"]["float_model"] - result["quality"]["quantized"] <= 1.5
        assert "raised to meet --max-drop" in {layer["reason"] for layer in result["layers"]}

    def test_a_ranking_that_is_cut_short_says_so(self, command, monkeypatch):
        monkeypatch.setattr(Settings, "deadline_for", lambda *args: 0.0)
        notes = command(f"{self.LINE} 3 --val-data test.npz").json["notes"]
        assert any("while the layers were ranked" in note for note in notes)

    def test_a_wide_one_stays_binary_and_warns_of_training_rows(self, command):
        result = command(f"{self.LINE} 60").json
        assert [layer["scheme"] for layer in result["layers"]] == [
            "int8",
            "binary",
            "binary",
            "int8",
        ]
        assert any("the float model has seen" in note for note in result["notes"])

    def test_a_missed_one_exits_1_and_writes_nothing(self, command, folder, monkeypatch):
        monkeypatch.setattr(budget, "MOST_ROUNDS", 1)
        ran = command(f"{self.LINE} 0.1 --val-data test.npz")
        assert ran.status == 1 and "No model came within 0.1 points" in ran.err
        assert not list(folder.glob("model.mixed*"))
