"""Plans each form that a mask or segment ids may turn out to have, and lets the device choose."""

import jax.numpy as jnp
from jax import lax

from jax_fattn._engines.pairs import TOO_MANY_PAIRS, is_affordable_as_pairs
from jax_fattn._engines.plan import OWN_ENGINES, Answer, Plan, Planner, Refusal, Request
from jax_fattn._engines.structure import Variant, cheaper_variants
from jax_fattn._problem.mask_forms import spelled_out


def with_structure(request: Request, plan: Planner) -> Answer:
    """Runs the first variant that equals the problem and is fused, or else the problem as it is.

    This happens while lowering, after vmap, so the choice is one branch and never a select.
    """
    general = plan(request)
    if isinstance(general, Refusal) or not general.wants_structure:
        return general
    if request.operands.mask_mod is not None and general.engine == "xla":
        return general  # That route skips its tiles too, and needs no array of pairs.
    conditions, plans, given = [], [], request.operands
    found = request.replace(has_finite_padding=not given.has_lengths and given.spans is None)
    # Our own kernels skip as much of the problem as it is.
    needless = {"xla", *OWN_ENGINES} if general.engine in OWN_ENGINES else {"xla"}
    for is_equal, operands, options in _variants(request):
        answer = plan(found.replace(operands=operands, options=options))
        if isinstance(answer, Plan) and answer.engine not in needless:
            conditions.append(is_equal)
            plans.append(answer)
    if not plans:
        return general.replace(wants_structure=False)

    def run() -> object:
        index = jnp.int32(len(plans))
        for position, is_equal in reversed(list(enumerate(conditions))):
            index = jnp.where(is_equal, position, index)
        return lax.switch(index, [branch.run for branch in (*plans, general)])

    # cuDNN would take the mask too if it were smaller, and only the device will know if it does.
    first = general if TOO_MANY_PAIRS in dict(general.refusals) else plans[0]
    engines = (y for x in (*plans, general) for y in (x.engine, *x.other_engines))
    others = dict.fromkeys(x for x in engines if x != first.engine)
    return first.replace(
        run=run, wants_structure=False, other_engines=tuple(others), has_variants=True
    )


def _variants(request: Request) -> list[Variant]:
    operands, options = request.operands, request.options
    if operands.needs_spelling_out:
        if not is_affordable_as_pairs(operands, request.mapped_dims, request.site.devices):
            return []
        operands, options = spelled_out(operands, options)
    return cheaper_variants(operands, options)


def again_after_nan(cudnn: Plan, safe: Plan) -> Plan:
    """NaN in an unused slot of a page can spoil cuDNN's results only by making them NaN."""

    def run() -> object:
        results = cudnn.run()
        return lax.cond(jnp.isnan(results.out).any(), safe.run, lambda: results)

    text = f"if cuDNN's output has NaN, the {safe.engine} engine makes it again"
    return cudnn.replace(run=run, rewrites=(*cudnn.rewrites, text))
