"""Plans each form that a mask or segment ids may turn out to have, and lets the device choose."""

import jax.numpy as jnp
from jax import lax

from jax_fattn._engines.plan import Answer, Plan, Planner, Refusal, Request
from jax_fattn._engines.structure import cheaper_variants
from jax_fattn._problem.mask_forms import is_affordable_as_pairs, spelled_out


def with_structure(request: Request, plan: Planner) -> Answer:
    """Runs the first variant that equals the problem and is fused, or else the problem as it is.

    This happens while lowering, after vmap, so the choice is one branch and never a select.
    """
    general = plan(request)
    if isinstance(general, Refusal) or not general.wants_structure:
        return general
    conditions, plans, variants = [], [], []
    if is_affordable_as_pairs(request.operands, request.mapped_dims, request.site.devices):
        variants = cheaper_variants(*spelled_out(request.operands, request.options))
    for is_equal, operands, options, capacities in variants:
        answer = plan(request.replace(operands=operands, options=options, capacities=capacities))
        if isinstance(answer, Plan) and answer.engine != "xla":
            conditions.append(is_equal)
            plans.append(answer)
    if not plans:
        return general.replace(wants_structure=False)

    def run() -> object:
        index = jnp.int32(len(plans))
        for position, is_equal in reversed(list(enumerate(conditions))):
            index = jnp.where(is_equal, position, index)
        return lax.switch(index, [branch.run for branch in (*plans, general)])

    others = dict.fromkeys(x.engine for x in (*plans, general) if x.engine != plans[0].engine)
    return plans[0].replace(run=run, wants_structure=False, other_engines=tuple(others))
