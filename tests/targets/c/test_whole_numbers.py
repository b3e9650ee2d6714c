import pytest
import torch
from torch import nn

from tests.c_programs import built

IDS = torch.tensor([[2**24 + 1, 2**40 + 3, -(2**53) - 5, 7], [2**62 + 9, 1, 2**31 + 2, -3]])


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 4), nn.Linear(4, 3)

    def forward(self, ids, times, tokens):
        gaps = times - times.amin(1, keepdim=True)
        rows = self.table((ids * 2654435761 + 17) % 101) + self.table(tokens)
        rows = rows + self.table(gaps.clamp(max=100)) * (ids == 2**40 + 3)[..., None]
        moved = torch.cat([ids[:, 1:], ids.gather(1, tokens[:, :1] % 4)], 1)
        bits = ((ids >> 7) ^ ~ids) & 0xFFFFFFFFFF | (ids << 3)
        rest = ids // -7 + ids.abs().fmod(1000) + ids.int() + torch.where(ids > times, -ids, times)
        return self.head(rows), moved, bits, rest, gaps.sum(1)


class Indexed(Hashed):
    def forward(self, ids, lengths):
        rows = self.table(ids) * (torch.arange(4) < lengths[:, None])[..., None]
        scores = self.head(rows[torch.arange(ids.shape[0]), lengths - 1])
        return scores, scores.argmax(1) * 2


class Summed(Hashed):
    def forward(self, ids):
        return self.head(self.table(ids.cumsum(1) % 101))


@pytest.mark.slow
def test_large_numbers_are_exact(checked, tmp_path):
    times = 1_700_000_000_000 + torch.tensor([[5, 0, 77, 3], [1, 2, 300, 4]])
    feed = {"ids": IDS, "times": times, "tokens": torch.randint(101, (2, 4))}
    code = checked(model := Hashed(), feed, scheme="int8")
    assert "const int64_t *input_ids, const int64_t *input_times" in code.header
    rows = [{name: x[row : row + 1] for name, x in feed.items()} for row in range(2)]
    for row, found in zip(rows, built(code, tmp_path / "net.c").run(rows), strict=True):
        assert [y.tolist() for y in found.values()][1:] == [y.tolist() for y in model(**row)[1:]]


def test_numbers_that_floats_hold_stay_floats(checked):
    feed = {"ids": torch.randint(101, (2, 4)), "lengths": torch.tensor([2, 4])}
    assert "int64_t" not in checked(Indexed(), feed, scheme="int8").header


def test_an_operator_on_floats_alone_gives_nan_for_a_large_number(checked, tmp_path):
    code = checked(Summed(), {"ids": (ids := torch.randint(1, 99, (2, 4)))}, scheme="int8")
    (found,) = built(code, tmp_path / "net.c").run([{"ids": ids[:1] * 2**30}])[0].values()
    assert found.isnan().all()
