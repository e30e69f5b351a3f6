"""Serves GPT-2 with continuous batching: one compiled step mixes prefills and decodes."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fattn
from examples import gpt2

STEP_TOKENS, SEQUENCES = 32, 4  # The most in a step. A longer prompt is taken in chunks.
PAGES, PAGE_SIZE = 96, 16
PROMPTS = (
    "One, two, three,",
    "The capital of France is",
    "A server keeps the keys and values of every request in pages of one shared pool. Each step "
    "takes a few tokens of a new prompt, and one token of each answer that is under way, so that",
    "Once upon a time",
    "The best way to learn a language is",
    "Monday, Tuesday,",
)


class Batch(NamedTuple):
    tokens: np.ndarray  # [STEP_TOKENS], like the next two.
    positions: np.ndarray
    slots: np.ndarray  # In the pool. Those of spare tokens lie outside it.
    bounds: np.ndarray  # [SEQUENCES + 1]
    lengths: np.ndarray
    table: np.ndarray


@dataclasses.dataclass
class Request:
    number: int
    text: list[int]
    final_length: int
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # Tokens whose keys and values are in the pool.


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def step(dtype: Any, parameters: Any, pools: list[Any], batch: Batch) -> tuple[Array, list[Any]]:
    """Gives each sequence's next token, and the pools with the new keys and values."""
    written: list[Any] = []

    def attend(query: Array, key: Array, value: Array, **_: Any) -> Array:
        place = jnp.divmod(batch.slots, PAGE_SIZE)
        layer = zip(pools[len(written)], (key, value), strict=True)
        written.append([pool.at[place].set(new[0], mode="drop") for pool, new in layer])
        key_pages, value_pages = written[-1]
        return jax_fattn.paged_attention(
            query[0], key_pages, value_pages, batch.table, batch.lengths, cu_seqlens_q=batch.bounds
        )[None]

    model = gpt2.GPT2(attend, dtype)
    logits: Any = model.apply({"params": parameters}, batch.tokens[None], batch.positions[None])
    return logits[0, batch.bounds[1:] - 1].argmax(-1), written


def next_batch(running: list[Request]) -> Batch:
    """Moves each request's `cached` on. The oldest come first, and so all decodes do."""
    tokens, positions, bounds, lengths = (
        np.zeros(size, np.int32) for size in (STEP_TOKENS, STEP_TOKENS, SEQUENCES + 1, SEQUENCES)
    )
    slots = np.full(STEP_TOKENS, PAGES * PAGE_SIZE, np.int32)
    table = np.full((SEQUENCES, gpt2.POSITIONS // PAGE_SIZE), -1, np.int32)
    for row, request in enumerate(running):
        new = np.arange(request.cached, len(request.text))[: STEP_TOKENS - bounds[row]]
        own = bounds[row] + np.arange(len(new))
        table[row, : len(request.pages)] = request.pages
        tokens[own], positions[own] = np.take(request.text, new), new
        slots[own] = table[row, new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE
        request.cached += len(new)
        bounds[row + 1 :], lengths[row] = bounds[row] + len(new), request.cached
    return Batch(tokens, positions, slots, bounds, lengths, table)


def serve(
    dtype: Any, parameters: Any, prompts: list[list[int]], count: int
) -> Iterator[tuple[int, list[int]]]:
    """Greedy. Gives each prompt's number and its text with `count` more tokens, as they finish."""
    waiting = collections.deque(Request(i, [*x], len(x) + count) for i, x in enumerate(prompts))
    running: list[Request] = []
    free_pages = list(range(PAGES))
    shape = (PAGES, PAGE_SIZE, gpt2.HEADS, gpt2.WIDTH // gpt2.HEADS)
    pools = [[jnp.zeros(shape, dtype) for _ in ("key", "value")] for _ in range(gpt2.LAYERS)]
    while waiting or running:
        while waiting and len(running) < SEQUENCES:
            if (needed := -(-waiting[0].final_length // PAGE_SIZE)) > len(free_pages):
                break
            running.append(waiting.popleft())
            running[-1].pages = [free_pages.pop() for _ in range(needed)]
        tokens, pools = step(dtype, parameters, pools, next_batch(running))
        for request, token in zip(list(running), tokens.tolist(), strict=False):
            if request.cached == len(request.text):
                request.text.append(token)
            if len(request.text) == request.final_length:
                running.remove(request)
                free_pages += request.pages
                yield request.number, request.text


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(prog="python -m examples.serve_gpt2", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--check", action="store_true", help="compare with flax's own attention")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(gpt2.download("tokenizer.json")).compile()
    prompts = [list(tokenizer.encode(prompt).ids) for prompt in arguments.prompts]
    if not all(0 < len(x) < len(x) + arguments.tokens <= gpt2.POSITIONS for x in prompts):
        parser.error(
            f"a prompt cannot be empty, and with --tokens (1 or more) must fit {gpt2.POSITIONS}"
        )

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    parameters = jax.device_put(gpt2.pretrained_parameters())
    plain = gpt2.GPT2(nn.dot_product_attention, dtype)
    for number, text in serve(dtype, parameters, prompts, arguments.tokens):
        print(f"{number}: {tokenizer.decode(text)!r}")
        if arguments.check:
            prompt = jnp.array(prompts[number])
            alone, _ = gpt2.generate(plain, parameters, prompt, arguments.tokens)
            print(f"   {'the same' if alone.tolist() == text else 'not'} as with plain attention")


if __name__ == "__main__":
    main()
