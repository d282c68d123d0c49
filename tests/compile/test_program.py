"""Fusing statements into loops."""

import pytest
import torch

from fedbias._engine.compile.lowering import copy_into
from fedbias._engine.compile.program import Program
from fedbias._engine.compile.views import UnsupportedError, strides_of


def real(program, *shape):
    return program.allocate(shape, torch.float64)


def chain(*steps):
    """Return a program in which each step moves the last result, and assigns it to a new tensor."""
    program = Program()
    values = [real(program, 3, 3)]
    for move, costly in steps:
        source = values[-1].moved(move)
        values.append(real(program, *source.shape))
        program.assign(values[-1], "2 * {0}", source, costly=costly)
    return program, values


SAME = (lambda places: places, False)


def test_statements_on_the_same_elements_share_a_loop_and_pass_values_in_variables():
    program, values = chain(SAME, SAME, SAME)
    assert len(program.blocks) == 1
    assert [value.buffer.read for value in values] == [True, False, False, False]


@pytest.mark.parametrize(
    "steps",
    [
        [SAME, (torch.t, False)],
        [SAME, (lambda places: places[1], False)],
        [(SAME[0], True), SAME],
    ],
    ids=["other elements", "another shape", "after a costly value"],
)
def test_what_cannot_use_a_variable_waits_for_the_loop_to_end(steps):
    program, values = chain(*steps)
    assert len(program.blocks) == 2
    assert values[1].buffer.read


def test_an_independent_statement_joins_an_earlier_loop_but_never_passes_a_line_of_text():
    program, values = chain(SAME, (lambda places: places[1], False))
    program.assign(joined := real(program, 3, 3), "-{0}", values[0])
    program.write("// a line")
    program.assign(later := real(program, 3, 3), "-{0}", values[0])
    assert (joined.buffer.written, later.buffer.written) == (0, 3)


def test_a_sum_is_read_only_once_it_is_complete():
    program = Program()
    terms, total = real(program, 3, 4), real(program, 4)
    program.add(total.broadcast((3, 4)), "{0}", terms, from_zero=True)
    program.assign(real(program, 3, 4), "{0} / {1}", terms, total)
    assert [block.extents for block in program.blocks] == [(3, 4), (3, 4)]
    assert program.blocks[0].zeroed == [total.buffer]


def test_what_a_loop_reads_from_before_lasts_through_it():
    program, (_, before) = chain(SAME)
    program.open_loop(0, 5)
    program.assign(inside := real(program, 3, 3), "{0}", before)
    program.assign(real(program, 3), "{0}", inside.moved(torch.diagonal))
    program.close_loop()
    assert (before.buffer.last, inside.buffer.last) == (4, 3)


@pytest.mark.parametrize(
    ("move", "read_later", "direct"),
    [(SAME[0], False, True), (SAME[0], True, False), (torch.t, False, False)],
    ids=["the same elements", "read later", "other elements"],
)
def test_a_state_is_overwritten_at_once_only_if_nothing_else_reads_it(move, read_later, direct):
    program, (state, new) = chain((move, False))
    if read_later:
        program.assign(real(program, 3), "{0}", state.moved(torch.diagonal))
    copy_into(program, [state], [new])
    assert (state.buffer.written == 0) == direct


def test_a_constant_is_passed_once_and_never_written_into_the_code():
    program, table, mask = Program(), torch.full((3, 4), 0.625).double(), torch.ones(4).bool()
    for constant in (table, table.T, table[0], mask, mask):
        program.copy(constant)
    assert [constant.dtype for constant in program.constants] == [torch.float64, torch.int64]
    assert not any("625" in code for block in program.blocks for code, _ in block.lines)


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        (lambda p: p.T, (0, [1, 4])),
        (lambda p: p.flip(1)[1:], (7, [4, -1])),
        (lambda p: p[2].expand(5, 4), (8, [0, 1])),
        (lambda p: p[1, 1], (5, [])),
        (lambda p: p.roll(1, 1), None),
    ],
)
def test_strides_are_found_where_there_are_any(move, expected):
    assert strides_of(move(torch.arange(12).view(3, 4))) == expected


@pytest.mark.parametrize(("shape", "dtype"), [((2,), torch.complex128), ((2, 0), torch.float64)])
def test_what_lanes_cannot_hold_is_declined(shape, dtype):
    with pytest.raises(UnsupportedError):
        Program().allocate(shape, dtype)
