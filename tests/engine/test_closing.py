import threading

from helpers import greedy

from chairlift import LLM


def test_a_closed_engine_that_is_still_referenced_keeps_no_thread(tiny):
    before = set(threading.enumerate())
    with LLM(tiny, threads=1) as llm:
        llm.generate(["a"], greedy(4, regex="[ab]{4}"))
        assert any("masks" in thread.name for thread in set(threading.enumerate()) - before)
    assert set(threading.enumerate()) <= before
