"""A plan in two halves: the host checks it at once, and XLA uploads it when it has reached that token."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dcp_cupy._arrays import INT32, Array, address_of, is_on_gpu
from dcp_cupy._attention.paged_layer import PagedLayer
from dcp_cupy._attention.plan import facts_of, make_step
from dcp_cupy._groups.agreement import agree
from dcp_cupy._groups.context import Context
from dcp_cupy._hosts.xla_calls import Operation, without_mesh
from dcp_cupy._masks import MaskRule
from dcp_cupy._step import Step

IN_JIT = "plan must be called outside jit, since it checks values on the host"
_MAY_STAY_ON_GPU = "page_table", "rejected", "key_range", "parents"
_FAR = 2**48  # operand i stands at the make-believe address (i + 1) * _FAR, until XLA gives the real one


def as_int32(name: str, values: Any) -> Any:
    """What does not fit is clipped, and so stays out of any range."""
    if (values := values if isinstance(values, jax.Array) else np.asarray(values)).dtype == INT32:
        return values
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    own, wanted = np.iinfo(values.dtype), np.iinfo(INT32)
    return values.clip(max(own.min, wanted.min), min(own.max, wanted.max)).astype(INT32)


def _local(array: Any) -> Any:
    return array if array.is_fully_addressable else array.addressable_data(0)


@dataclasses.dataclass(eq=False)
class _Pending:
    layer: PagedLayer
    step: Step
    table: Array
    rejected: Array
    receipt: Any = None  # a result of its call that is never donated


class Planner:
    """There is one for each group. Construction is collective.

    The ranks compare their plans over a channel of their own, since XLA may still be using the group's for
    earlier steps.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._channel = ctx, ctx.second_channel()
        self._pending: deque[_Pending] = deque()
        operation = Operation(ctx, self._upload, is_recordable=False)
        self._enqueue = jax.jit(lambda token, *operands: operation(token, (), operands, [token]))

    def plan(
        self, layer: PagedLayer, num_pages: int, token: Any, arguments: Mapping[str, Any]
    ) -> tuple[Step, Any]:
        """A plan that any rank refuses is refused on all, and then the token has not been used."""
        ctx, operands = self._ctx, list[Any]()
        try:
            ctx.errors.check_values()
            given = {
                name: x if x is None or type(x) is np.ndarray else self._checkable(name, x, operands)
                for name, x in arguments.items()
            }
            step, table, rejected = make_step(ctx, layer._geometry, **given)
            if step.overwrite:
                raise ValueError(step.overwrite)
            if step.top_page >= num_pages:
                raise ValueError(
                    f"page_table names page {step.top_page}, but the caches have {num_pages} pages"
                )
        except (TypeError, ValueError) as error:
            agree(self._channel, "plan", {}, error)
            raise
        agree(self._channel, "plan", facts_of(step, rejected))
        if self._pending:
            self._forget_skipped()
        self._pending.append(
            plan := _Pending(layer, step, table if is_on_gpu(table) else table.copy(), rejected)
        )
        with without_mesh():
            own, receipt = self._enqueue(local := _local(token), *operands)
        if isinstance(own, jax.core.Tracer):  # the token was a constant of the function that is being traced
            raise ValueError(IN_JIT)
        plan.receipt = receipt
        if local is token:
            return step, own
        return step, jax.make_array_from_single_device_arrays(token.shape, token.sharding, [own])

    def _forget_skipped(self) -> None:
        """XLA never comes to a plan whose token is from a program that failed. The next must not get it."""
        for plan in self._pending.copy():
            if plan.receipt is None or plan.receipt.is_ready():
                with contextlib.suppress(ValueError):  # it has just been uploaded after all
                    self._pending.remove(plan)

    def _checkable(self, name: str, value: Any, operands: list[Any]) -> Any:
        """JAX's arrays on the GPU become operands, and the checks get stand-ins for them."""
        if name == "key_range" and isinstance(value, tuple | list):
            return [self._checkable("key_range[i]", each, operands) for each in value]
        if not isinstance(value, jax.Array):
            if is_on_gpu(value):
                raise TypeError(f"{name} must be on the host or be JAX's, so that XLA can order its reading")
            return value
        value = _local(value)
        if self._ctx.gpu is None or self._ctx.compares_calls or not name.startswith(_MAY_STAY_ON_GPU):
            return np.asarray(value)
        with without_mesh():
            operands.append(value := as_int32(name, value))
        return self._ctx.ops.view(len(operands) * _FAR, value.shape, INT32, None, None)

    def _upload(self, addresses: Sequence[int]) -> None:
        def real(array: Array) -> Array:
            if not is_on_gpu(array) or not array.size:
                return array
            operand, offset = divmod(address_of(array), _FAR)
            return self._ctx.ops.view(addresses[operand] + offset, array.shape, INT32, array.strides, None)

        plan = self._pending.popleft()
        plan.step.rule = plan.step.rule and MaskRule(*map(real, plan.step.rule))
        plan.layer._take_plan(plan.step, real(plan.table), real(plan.rejected))
