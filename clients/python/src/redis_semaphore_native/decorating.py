"""Runs each call of a function inside a block, from its first line to its last."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any


def inside(block: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The result is of the same kind, since frameworks call each kind in its own way."""

    def plain(*arguments: Any, **keywords: Any) -> Any:
        with block:
            return function(*arguments, **keywords)

    async def coroutine(*arguments: Any, **keywords: Any) -> Any:
        async with block:
            return await function(*arguments, **keywords)

    def generator(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        with block:
            return (yield from function(*arguments, **keywords))  # type: ignore[no-any-return]

    async def async_generator(*arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
        async with block, aclosing(function(*arguments, **keywords)) as inner:
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: async_generator,
    }
    # An object's kind is that of its `__call__`.
    bodies = (function, type(function).__call__)
    wrapper = next((kinds[test] for test in kinds if any(map(test, bodies))), plain)
    return functools.wraps(function)(wrapper)
