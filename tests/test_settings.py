import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wootz
from wootz.check.tensors import randn


def has_cpu():
    return "cpu" in wootz.info("cpu")["features"]


def test_settings_nest_and_refuse_what_they_do_not_know():
    x = randn(1, 8)
    with wootz.settings(disable=["cpu"]), wootz.settings(max_sms=3), pytest.raises(RuntimeError, match="no kernel"):
        wootz.silu_and_mul(x)
    for bad, message in (
        ({"kernel": "best"}, "no kernel named 'best'"),
        ({"disable": ["tma"]}, "unknown feature 'tma'"),
    ):
        with pytest.raises(ValueError, match=message), wootz.settings(**bad):
            pass
    assert wootz.silu_and_mul(x).shape == (1, 4)


def test_settings_are_of_one_thread():
    with ThreadPoolExecutor(1) as other, wootz.settings(disable=["cpu"]):
        assert other.submit(has_cpu).result() and not has_cpu()


def test_the_defaults_return_after_two_threads_blocks_overlap():
    second_began, first_ended = threading.Event(), threading.Event()

    def second():
        with wootz.settings(max_sms=3):
            second_began.set()
            first_ended.wait()
        return has_cpu()

    with ThreadPoolExecutor(1) as other:
        with wootz.settings(disable=["cpu"]):
            afterwards = other.submit(second)
            second_began.wait()
        first_ended.set()
        assert afterwards.result() and has_cpu()


def test_blocks_of_generators_may_end_in_any_order():
    def holding(**values):
        with wootz.settings(**values):
            yield

    first, second = holding(disable=["cpu"]), holding(batch_invariant=True)
    next(first), next(second)
    first.close()
    assert has_cpu() and wootz.runtime.is_batch_invariant()
    second.close()
    assert has_cpu() and not wootz.runtime.is_batch_invariant()
