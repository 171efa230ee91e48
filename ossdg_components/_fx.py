"""Support for ``torch.fx`` symbolic tracing."""

from collections.abc import Callable
from functools import wraps
from typing import cast

from torch.fx import Proxy


def trace_as_leaf[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make FX record a call of ``function`` as one node, so that it can branch on shapes.

    ``torch.fx.wrap`` would cover only the calls made from the module that defines ``function``.
    """

    @wraps(function)
    def call_or_record(*args: P.args, **kwargs: P.kwargs) -> R:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Proxy):
                proxy = value.tracer.create_proxy("call_function", call_or_record, args, kwargs)
                return cast(R, proxy)
        return function(*args, **kwargs)

    return call_or_record
