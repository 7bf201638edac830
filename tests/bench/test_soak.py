"""The soak run's verdicts, on a stand-in for the engine."""

import itertools
import math

import pytest

from bench import soak


def right(requests):
    return [soak.Answer(x.tokens, -1.0) for x in requests]


def level():
    return {"tensors": 100.0}


@pytest.mark.parametrize("count", [3, 205])
def test_every_request_is_sent_once(count):
    sent = []
    figures = soak.run(lambda requests: right(sent.extend(requests) or requests), level, count)
    assert "failed" not in figures and len(sent) == count
    assert all(x.prompt and 0 < x.tokens <= 4096 - len(x.prompt) for x in sent)


@pytest.mark.parametrize("spoiled", [{"tokens": 0}, {"log_probability": math.nan}])
def test_a_bad_answer_fails(spoiled):
    figures = soak.run(lambda requests: [right(requests)[0]._replace(**spoiled), *right(requests)[1:]], level, 30)
    assert figures["failed"] == "10 answers were short or not finite"


def test_a_leak_fails():
    sizes = itertools.count(100, 2)
    assert soak.run(right, lambda: {"tensors": next(sizes)}, 30)["failed"] == "tensors grew by 18 MB"
