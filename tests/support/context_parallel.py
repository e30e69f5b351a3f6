"""Checks a case whose tokens are split over ranks."""

import jax

import jax_fattn


def check_over_ranks(case, strategy, route, over_ranks):
    """`over_ranks(f)(by_token, shared)` calls `f` on each rank's share of `by_token`."""
    arrays, data, (dout, _) = case.inputs()

    def on_rank(by_token, whole):
        shared, tables = whole
        return jax_fattn.context_parallel_attention(
            **by_token,
            **shared,
            **(case.functions.arguments(tables) if case.functions else {}),
            axis_name="tokens",
            strategy=strategy,
            scale=case.scale,
            is_causal=case.causal,
            local_window_size=case.window,
            logits_soft_cap=case.cap,
            dropout_rate=case.dropout,
            implementation=route.implementation,
        )

    def attend(arrays):
        by_token = arrays | data
        shared = {name: by_token.pop(name) for name in ("sinks", "dropout_rng") if name in by_token}
        names = case.functions.shapes if case.functions else ()
        tables = {name: by_token.pop(name) for name in names}
        return over_ranks(on_rank)(by_token, (shared, tables))

    @jax.jit
    def step(arrays):
        out, pullback = jax.vjp(attend, arrays)
        return {"out": out, **{f"d{name}": x for name, x in pullback(dout)[0].items()}}

    case.compare(step, arrays, data, (dout, None))
    route.assert_ran("forward", "backward")
