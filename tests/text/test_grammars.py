"""Grammars that a caller wrote, against llguidance's own conversion."""

import random

import pytest
from llguidance import gbnf_to_lark

from chairlift.text.lark import nested_rule


def random_gbnf(rng):
    names = ["root", *(f"rule-{n}" for n in range(rng.randrange(1, 9)))]
    parts = [*names[1:], *['"a"', "[0-9]", '("b" | "c")'] * 3]

    def sequence():
        return " ".join(part + rng.choice(["", "?", "*"]) for part in rng.sample(parts, 2))

    rng.shuffle(names)
    return "".join(f"# of {name}\n{name} ::= {sequence()} | {sequence()}\n" for name in names)


@pytest.mark.parametrize("seed", range(4))
def test_gbnf_becomes_what_llguidance_makes_of_it(seed):
    rng = random.Random(seed)
    for grammar in (random_gbnf(rng) for _ in range(50)):
        _, *expected = filter(None, gbnf_to_lark.any_to_lark(grammar).split("\n"))
        assert nested_rule(grammar).split("\n")[1:-1] == expected


def test_a_chain_of_rules_is_not_read_once_for_each(monkeypatch):
    asked, own = [], gbnf_to_lark.RuleRefNode.is_terminal
    monkeypatch.setattr(
        gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: asked.append(node) or own(node)
    )
    chain = "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(500))
    assert 'R499: "a" R500?' in nested_rule(f'root ::= r0\n{chain}r500 ::= "z"')
    assert len(asked) <= 1000


@pytest.mark.parametrize("blank", ["\n", " \n", "\r\n"])
@pytest.mark.parametrize("rule", ['start: "a"', 'root ::= "a"'])
def test_blank_lines_do_not_reach_the_search_that_is_slow_on_them(monkeypatch, blank, rule):
    seen, own = [], gbnf_to_lark.is_lark_syntax
    monkeypatch.setattr(gbnf_to_lark, "is_lark_syntax", lambda text: seen.append(text) or own(text))
    assert nested_rule(blank * 99 + rule).split() == ["%lark", "{", "start:", '"a"', "}"]
    assert seen == [rule]
