"""`override`: our attention in code that cannot be edited."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_fattn._api import arguments, like_jax_nn
from jax_fattn._api.bound_options import check_bound_options
from jax_fattn._api.context_parallel import Strategy
from jax_fattn._problem.errors import warn_once

_EINSUMS = ("qk_attn_weights_einsum", "attn_weights_value_einsum", "einsum_dot_general")
_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_NO_PAUSES = "Put override around the model's calls, with no yield or await inside it."
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class _Override:
    """Equal ones share what JAX has traced under them."""

    key: Hashable
    options: dict[str, Any] = dataclasses.field(compare=False)


# Each thread has a value of its own, which is a part of the key of JAX's caches.
_active = jax.make_user_context(None)
_first_use = threading.Lock()


def _present_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # No event loop is running.
        return None


class _OpenBlocks(threading.local):
    """JAX's context restores what it found, which leaks when tasks end blocks out of order."""

    def __init__(self) -> None:
        self.innermost_first: list[tuple[_Override, asyncio.Task[Any] | None]] = []
        self._context = contextlib.ExitStack()

    def activate_innermost(self) -> None:
        self._context.close()
        if self.innermost_first:
            self._context.enter_context(_active(self.innermost_first[0][0]))

    def check_other_tasks(self, entering: _Override | None = None) -> None:
        """JAX's context is the thread's, so all tasks that wait in a block must agree with this."""
        here = (None, _present_task())
        own = entering or next((x for x, task in self.innermost_first if task in here), None)
        if any(x != own for x, task in self.innermost_first if task not in here):
            raise RuntimeError(f"Another task awaits in an override of its own. {_NO_PAUSES}")


_open = _OpenBlocks()


class _Block(contextlib.ContextDecorator):
    def __init__(self, own: _Override) -> None:
        self.own = own

    def __enter__(self) -> None:
        with _first_use:
            _divert_all()
        _open.check_other_tasks(self.own)
        _open.innermost_first.insert(0, (self.own, _present_task()))
        _open.activate_innermost()

    def __exit__(self, *_: object) -> None:
        entries = [x for x in _open.innermost_first if x[0] is self.own]
        if not entries:
            raise RuntimeError(f"A block of override must end on its own thread. {_NO_PAUSES}")
        # Tasks may share one override, and a generator may be closed by another task than its own.
        _open.innermost_first.remove(min(entries, key=lambda x: x[1] is not _present_task()))
        _open.activate_innermost()

    def __call__(self, function: _Function) -> _Function:
        if any(runs_later(function) for runs_later in _RUNS_LATER):
            raise TypeError(
                "override cannot decorate a generator or an async function, whose body runs after "
                f"the call has returned. {_NO_PAUSES}"
            )
        return super().__call__(function)


def override(
    *,
    compute_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    strategy: Strategy = "ring",
    **attention_options: Any,
) -> _Block:
    """A context, or a decorator, in which JAX's and flax's attention functions run ours.

    They are `jax.nn.dot_product_attention`, whatever `implementation` its caller names, and the
    default functions of linen's and nnx's modules. It holds for the present thread. The arguments
    are those of `flax.make_attention_fn`, and none may be traced.
    """
    check_bound_options("override", axis_name, strategy, attention_options)
    options = {"compute_dtype": compute_dtype, "axis_name": axis_name, "strategy": strategy}
    options |= attention_options
    if traced := [name for name, x in options.items() if arguments.is_traced(x)]:
        raise TypeError(f"override takes no traced {traced[0]}. Pass it to attention itself.")
    # A copy, since the user may change an array that a trace has been kept for.
    options = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, options)
    leaves, tree = jax.tree.flatten(options)
    return _Block(_Override((tree, *map(_key_of, leaves)), options))


def _key_of(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    # The override keeps it alive, so no other object gets its identity.
    return (type(x), x) if isinstance(x, Hashable) else id(x)


@functools.cache
def _divert_all() -> None:
    _divert(jax.nn.dot_product_attention, _for_jax_nn)
    for name in ("flax.linen.attention", "flax.nnx.nn.attention"):
        try:
            module = importlib.import_module(name)
        except (ImportError, AttributeError):  # flax is optional, and nnx does not fit every JAX.
            continue
        _divert(module.dot_product_attention, _for_flax)


def _divert(function: Any, ours: Callable[..., Any]) -> None:
    """Changes the function itself, since modules' defaults and `from` imports already hold it.

    It stays so, and does what it did before for any thread that is in no override.
    """
    function = inspect.unwrap(function)
    if function.__module__.startswith("jax_fattn"):  # The user has put ours in its place.
        return
    original = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )
    original.__kwdefaults__, signature = function.__kwdefaults__, inspect.signature(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if (own := _active.value) is None:
            return original(*args, **kwargs)
        _open.check_other_tasks()
        return ours(own.options, original, signature.bind(*args, **kwargs).arguments)

    def diverted(*args: Any, _jax_fattn: Callable[..., Any], **kwargs: Any) -> Any:
        return _jax_fattn(*args, **kwargs)

    function.__signature__ = signature  # linen passes only the keywords that this names.
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_jax_fattn": dispatch}
    function.__code__ = diverted.__code__


def _for_jax_nn(options: dict[str, Any], _: Callable[..., Any], given: dict[str, Any]) -> Any:
    return like_jax_nn.dot_product_attention(options, **given)


def _for_flax(options: dict[str, Any], original: Callable[..., Any], given: dict[str, Any]) -> Any:
    from jax_fattn.flax import make_attention_fn

    custom = [name for name in _EINSUMS if given.get(name) not in (None, jax.lax.dot_general)]
    # flax's own function would ignore any option, so that call gets make_attention_fn's error.
    if custom and not any(x is not None for name, x in options.items() if name != "strategy"):
        reason = f"no fused kernel can call its {custom[0]}"
        warn_once("override", f"jax_fattn.override leaves a call to flax, since {reason}.", None)
        return original(**given)
    return make_attention_fn(**options)(**given)
