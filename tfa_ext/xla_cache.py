"""Lets equal graphs share one XLA program, so that a process which trains again does not grow.

XLA keeps each program until the process ends, under the name of its function, and TensorFlow gives
each trace a new name. Here a trace is named after its content. This reaches into TensorFlow.
"""

import dataclasses
import hashlib
import re
import weakref
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction


@dataclasses.dataclass
class _Lease:
    """Keeps a renamed function defined, with those that it calls, while any trace uses it."""

    function: AtomicFunction


_LEASES: "weakref.WeakValueDictionary[str, _Lease]" = weakref.WeakValueDictionary()


def share_program(trace: Any) -> None:
    """Call it on a concrete function before it first runs. Its variables are only inputs."""
    own, runtime = trace._inference_function, context.context()
    name = f"xla_{_fingerprint(own.name.decode())}"

    def renamed() -> AtomicFunction:
        return AtomicFunction(name, runtime, own.function_type, [own], own.call_options)

    lease = _LEASES.get(name)
    if lease is None:
        definition = own.definition
        definition.signature.name = name
        runtime.add_function_def(definition)
        lease = _LEASES[name] = _Lease(renamed())
    trace._inference_function, trace._lease = renamed(), lease


def _fingerprint(name: str) -> str:
    """A hash of all that a function computes, without the names of its nodes."""
    function = context.context().get_function_def(name)
    inputs, nodes = function.signature.input_arg, function.node_def
    numbers = {each.name: str(number) for number, each in enumerate([*inputs, *nodes])}

    def source(reference: str) -> str:
        return re.sub(r"[^^:]+", lambda found: numbers[found[0]], reference, count=1)

    parts: list[Any] = [
        [each.type for each in inputs],
        [source(function.ret[each.name]) for each in function.signature.output_arg],
        sorted(map(source, function.control_ret.values())),
    ]
    for node in nodes:
        data = [source(each) for each in node.input if not each.startswith("^")]
        after = sorted(source(each) for each in node.input if each.startswith("^"))
        attributes = [(key, _content(node.attr[key])) for key in sorted(node.attr) if key[0] != "_"]
        parts.append((node.op, node.device, data, after, attributes))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _content(attribute: Any) -> object:
    functions = [attribute.func] if attribute.HasField("func") else attribute.list.func
    called = [_fingerprint(function.name) for function in functions]
    return called or attribute.SerializeToString(deterministic=True)
