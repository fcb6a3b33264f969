"""The runner keeps no key that a sliding window has passed, and loses none that it has not."""

from itertools import accumulate

from hypothesis import example, given, settings
from hypothesis import strategies as st

import wootz
from checkpoints import write_tiny
from wootz.runner.generation import Generation, chunks
from wootz.runner.pages import PAGE_SIZE, Plan, pages_of, recycled_pages
from wootz.runner.sampling import Sampling


@settings(max_examples=200)
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=5), st.integers(1, 100), st.integers(1, 70), st.integers(0, 15)
)
@example([300, 300, 17, 300], 64, 17, 15)
def test_every_query_finds_its_window(prompts, chunk, window, drafts):
    plan = Plan(prompts, chunk, 80, drafts)
    (places, count), slots = recycled_pages(plan, window), {}
    firsts = list(accumulate(map(pages_of, plan.capacities), initial=0))

    def run(spans):
        def slot(request, position):
            return places[firsts[request] + position // PAGE_SIZE], position % PAGE_SIZE

        slots.update({slot(r, position): (r, position) for r, start, end in spans for position in range(start, end)})
        assert all(
            slots[slot(r, key)] == (r, key) for r, start, end in spans for key in range(max(start - window + 1, 0), end)
        )

    for spans in chunks(prompts, chunk):
        run(spans)
    for step in range(-1, plan.new_tokens):  # A drafter comes back to a prompt's last token.
        run([(request, length + step, length + step + 1 + plan.spare) for request, length in enumerate(prompts)])
    assert max(places) < count <= (len(prompts) * (window + plan.spare + 32) + window + chunk + 32) // PAGE_SIZE


def test_the_cache_of_a_sliding_model_does_not_grow_with_the_text(tmp_path):
    network = wootz.load(write_tiny(tmp_path, "mistral", sliding_window=100), device="cpu").network
    short, long = (Generation(network, [length] * 3, length, Sampling()).cache.nbytes for length in (5000, 50_000))
    assert short == long < 2 * 2 * 64 * 4 * (2048 + 4 * 132)
