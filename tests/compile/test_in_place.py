"""Entries that are updated in place."""

import pytest
import torch
from cases import sampled
from kernel_cases import built, traced

from fedbias._engine.compile import native

CHAINS, ROUNDS, DRAWN, DIM = 11, 6, 4, 3


def sampled_round(write, clients):
    """Return a round that moves x and the drawn clients' rows, whose targets are in a table."""
    targets = torch.linspace(-1, 1, clients * DIM, dtype=torch.float64).view(clients, DIM)

    def round_(x, rows, drawn):
        own = rows[drawn]
        new = own / 2 + (targets.index_select(0, drawn) - x).tanh()
        x = x + (new - own).mean(0)
        return [x, write(rows, drawn, own, new), x]

    return round_


def assigned(rows, drawn, own, new):
    rows = rows.clone()
    rows[drawn] = new
    return rows


WRITES = {
    "index_copy": lambda rows, drawn, own, new: rows.index_copy(0, drawn, new),
    "index_add": lambda rows, drawn, own, new: rows.index_add(0, drawn, new - own),
    "scatter": lambda rows, drawn, own, new: rows.scatter(0, drawn[:, None].expand(-1, DIM), new),
    "assignment": assigned,
    "rows swapped": lambda rows, drawn, own, new: rows.index_copy(0, drawn, rows[drawn.flip(0)]),
    "no write": lambda rows, drawn, own, new: rows,
}
ELSEWHERE = {
    "read whole": lambda rows, drawn, own, new: rows.index_copy(0, drawn, new + rows.mean(0)),
    "changed whole": lambda rows, drawn, own, new: rows.index_copy(0, drawn, new) * 0.9,
    "written twice": lambda rows, drawn, own, new: rows.index_add(0, drawn, new).index_add(
        0, drawn, own
    ),
}


def inputs(clients):
    generator = torch.Generator().manual_seed(0)
    x, rows = (
        torch.randn(1, CHAINS, *shape, dtype=torch.float64, generator=generator)
        for shape in ([DIM], [clients, DIM])
    )
    # Clients come again within a round, as under weighted sampling, and in later rounds.
    drawn = torch.randint(5, (ROUNDS, CHAINS, DRAWN), generator=generator) * (clients // 5)
    return [x, rows], drawn


def first_chain(write, clients):
    state, drawn = inputs(clients)
    one = [value[0, 0] for value in (*state, drawn)]
    return traced(sampled_round(write, clients), one), 2, 1


@pytest.mark.parametrize("name", sampled(WRITES | ELSEWHERE, {"index_copy", "index_add"}))
def test_rounds_on_the_drawn_clients_match_a_plain_loop(name):
    write, clients = (WRITES | ELSEWHERE)[name], 20
    (state, drawn), round_ = inputs(clients), sampled_round(write, clients)
    kernel = built(*first_chain(write, clients), CHAINS)
    got = kernel(state, [drawn], [], range(ROUNDS), ())
    assert all(map(torch.equal, state, inputs(clients)[0]))
    for chain in range(CHAINS):
        (x, rows), total = (value[0, chain] for value in state), 0
        for picks in drawn[:, chain]:
            x, rows, seen = round_(x, rows, picks)
            total += seen
        for found, wanted in zip(got, (x, rows, total), strict=True):
            torch.testing.assert_close(found[0, chain], wanted, rtol=1e-12, atol=1e-13)
    again = kernel(state, [drawn], [], range(ROUNDS), (), overwrite=True)
    assert all(map(torch.equal, again, got))
    assert again[1].data_ptr() == state[1].data_ptr()


@pytest.mark.parametrize("name", WRITES)
def test_neither_a_loop_nor_the_working_memory_grows_with_the_clients(name):
    few, many = (native.program_of(*first_chain(WRITES[name], n)) for n in (100, 20_000))
    assert [block.extents for block in few.blocks] == [block.extents for block in many.blocks]
    assert native.code_of(few, 8)[1] == native.code_of(many, 8)[1] < 2**14
