"""Ordering a program's loops and laying out its memory."""

import re

import pytest
import torch

from fedbias._engine.compile.lowering import copy_into
from fedbias._engine.compile.program import Program
from fedbias._engine.compile.render import CACHE_LINE, render

LANES = 8


def pipeline(stages, clients, move=lambda places: places, code="lane_exp({0})"):
    """Return a program that takes (clients, 4) numbers through loops that cannot be fused."""
    program = Program()
    value = program.allocate((clients, 4), torch.float64)
    program.write("// load", value.buffer)
    for _ in range(stages):
        source, value = value.moved(move), program.allocate((clients, 4), torch.float64)
        program.assign(value, code, source, costly=True)
    program.write("// store", value.buffer)
    return program


def test_memory_is_used_again_once_its_value_is_dead():
    sizes = [render(pipeline(stages, clients=3), LANES)[1] for stages in (1, 2, 30)]
    assert sizes == [2 * (3 * 4 * LANES * 8 + CACHE_LINE)] * 3


def test_what_passes_between_loops_over_many_clients_takes_one_strip():
    code, size = render(pipeline(30, clients=1000), LANES)
    assert code.count("EACH_STRIP(1000, 8)") == 1
    assert size < 2.05 * 1000 * 4 * LANES * 8  # the first and the last value, and little more


def test_loops_that_mix_clients_run_whole():
    assert "STRIP" not in render(pipeline(3, 1000, lambda places: places.flip(0)), LANES)[0]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_buffers_that_a_loop_uses_are_aligned_and_apart(lanes):
    program = pipeline(1, clients=5)
    values = [program.allocate((size,), torch.float64) for size in (1, 7, 7, 64)]
    program.write("// all at once", *(value.buffer for value in values))
    code, size = render(program, lanes)
    offsets = dict(re.findall(r"(b\d+) = \(double\*\)\(arena \+ (\d+)\)", code))
    spans = sorted((int(offsets[v.buffer.name]), v.buffer.size * lanes * 8) for v in values)
    assert all(start % CACHE_LINE == 0 for start, _ in spans)
    starts = [start for start, _ in spans[1:]] + [size]
    assert all(sum(span) <= following for span, following in zip(spans, starts, strict=True))


def test_a_value_that_stays_in_a_variable_takes_no_memory():
    program = Program()
    value = first = program.allocate((3, 4), torch.float64)
    for _ in range(5):
        value = program.copy(value)
    code, size = render(program, LANES)
    assert set(re.findall(r"\bb\d+", code)) == {first.buffer.name}
    assert size == first.buffer.size * LANES * 8 + CACHE_LINE


@pytest.mark.parametrize("from_zero", [True, False])
def test_a_short_form_is_tried_first_only_where_running_twice_does_no_harm(from_zero):
    program = Program()
    x, y, total = (program.allocate((3,), torch.float64) for _ in range(3))
    program.assign(y, "lane_expm1({0})", x, costly=True)
    program.add(total, "{0}", x, from_zero=from_zero)
    code = render(program, LANES)[0]
    assert "lane_expm1(" in code
    assert ("guess_expm1(" in code) == from_zero


def local_steps(move):
    """Return the code of a loop that takes (1000, 4) numbers through two costly statements."""
    program = Program()
    value = carried = program.allocate((1000, 4), torch.float64)
    program.write("// load", carried.buffer)
    program.open_loop(0, 5)
    for change in (move, lambda places: places.view(4000)):
        source = value.moved(change)
        value = program.allocate(source.shape, torch.float64)
        program.assign(value, "lane_exp({0})", source, costly=True)
    copy_into(program, [carried], [value.reshaped([1000, 4])])
    program.close_loop()
    return render(program, LANES)[0]


def test_a_strip_of_clients_takes_all_its_steps_at_once_unless_clients_mix():
    apart = local_steps(lambda places: places)
    assert re.search(r"EACH_STRIP\(1000, 8\) \{\nfor \(int64_t n", apart)
    assert apart.count("EACH_STRIP") == apart.count("EACH_IN_STRIP(i0, 4)") == 1
    mixed = local_steps(lambda places: places.flip(0))
    assert mixed.index("for (int64_t n") < mixed.index("EACH_STRIP")
