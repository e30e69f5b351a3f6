"""Trains a flax decoder on packed documents: a small one on a CPU, 358M parameters on a GPU."""

import argparse
import time

import jax
from tqdm import trange

from examples import decoder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.train_decoder", description=__doc__)
    parser.add_argument("--attention", choices=decoder.ATTENTIONS, default="jax_fattn")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--small", action="store_true", default=jax.default_backend() == "cpu")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.rows) < 1:
        parser.error("--steps and --rows must be at least 1")

    size = decoder.SMALL if arguments.small else decoder.FULL
    model = decoder.Decoder(size, arguments.attention)
    batches = decoder.packed_batches(size, arguments.rows)
    state = decoder.initial_state(size)
    state, loss = decoder.train_step(model, state, next(batches))  # Compiles.
    first_loss, start = float(loss), time.perf_counter()
    for step in (progress := trange(1, arguments.steps + 1)):
        state, loss = decoder.train_step(model, state, next(batches))
        if step % 10 == 0 or step == arguments.steps:
            progress.set_postfix_str(f"loss {float(loss):.3f}", refresh=False)
            rate = step * arguments.rows * size.tokens / (time.perf_counter() - start)
            progress.set_description(f"{rate:,.0f} tokens/s")
    print(f"loss {first_loss:.3f} -> {float(loss):.3f}, {rate:,.0f} tokens/s")


if __name__ == "__main__":
    main()
