import itertools

import pytest
import torch

from quantize_tool.fitting import rounding
from quantize_tool.fitting.grid import CodeGrid
from quantize_tool.formats.codecs import CODECS


def problem_of(encoding, rows=16, length=150):
    torch.manual_seed(0)
    x = torch.randn(4000, 20) @ torch.randn(20, length) + torch.randn(4000, length)
    gram = (x.T @ x / len(x))[None, None]
    return rounding.Problem(torch.randn(1, 1, rows, length), gram, CodeGrid(CODECS[encoding]))


def error(problem, found):
    gap = found.levels * found.step - problem.target
    return float((gap @ problem.gram * gap).sum())


@pytest.mark.parametrize("encoding", ["binary", "ternary", "ternary2", "int4"])
def test_each_stage_lowers_the_error(encoding):
    problem = problem_of(encoding)
    carry = rounding.factored(problem.gram)[0]
    plain = problem.with_best_step(problem.nearest(problem.target / problem.plain_step()))
    compensated = rounding.search_steps(problem, carry, (1.0,))
    searched = rounding.search_steps(problem, carry, (1.0, *rounding.STEP_FACTORS))
    stages = plain, compensated, searched, rounding.sweep(problem, searched)
    errors = [error(problem, found) for found in stages]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 2
    annealed = rounding.solve(problem, thorough=True)
    assert error(problem, annealed) < 0.95 * errors[-1]
    assert set(annealed.levels.unique().tolist()) <= set(problem.grid.codec.levels)


def test_a_short_row_comes_close_to_the_best_of_all_codes():
    problem = problem_of("ternary", rows=32, length=6)
    every = torch.tensor(list(itertools.product((-1.0, 0.0, 1.0), repeat=6)))
    best = None
    for codes in every:
        found = problem.with_best_step(codes.expand_as(problem.target))
        best = found if best is None else best.or_better(found)
    found = error(problem, rounding.solve(problem, thorough=True))
    assert error(problem, best) <= found < 1.35 * error(problem, best)


def test_coupled_rows_cancel_their_errors_where_the_outputs_are_correlated():
    problem = problem_of("ternary", rows=48, length=60)
    mixing = torch.randn(4, 48)
    outputs = mixing.T @ mixing + 0.2 * torch.eye(48)
    alone = rounding.solve(problem, thorough=True)
    gaps = [
        (found.levels * found.step - problem.target)[0, 0]
        for found in (alone, rounding.anneal_coupled(problem, alone.step, outputs))
    ]
    errors = [float((outputs @ gap @ problem.gram[0, 0] * gap).sum()) for gap in gaps]
    assert errors[1] < 0.7 * errors[0]
