"""``from_torch``: copy the members, record the forward pass, and check the result."""

import copy
import pickle
import random
import sys
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.arguments import Rng, generator
from tinygrad_rl.core import Tensor, no_grad
from tinygrad_rl.errors import ArgumentError, UnsupportedError
from tinygrad_rl.nn.module import Module
from tinygrad_rl.nn.pytorch.members import Members, array_of
from tinygrad_rl.nn.pytorch.torch_program import Converted, TorchValue, replaced
from tinygrad_rl.state.contents import GENERATORS, random_state, reachable
from tinygrad_rl.state.isolation import remember


def from_torch(module: Any, example: Any, *, rng: Rng = None) -> Module:
    """Return a copy of a PyTorch model as a Module of ours, checked on an example input.

    For several inputs, give a tuple. ``rng`` is for the copy's dropout and noise.
    """
    torch = sys.modules.get("torch")  # whoever has such a model has loaded it
    if torch is None or not isinstance(module, torch.nn.Module):
        advice = " Pass its network: model.q_net." if hasattr(module, "q_net") else ""
        raise ArgumentError(
            f"from_torch needs a torch.nn.Module, and got a {type(module).__name__}.{advice}"
        )
    if any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()):
        raise UnsupportedError("from_torch cannot follow TorchScript. Pass the Python model.")
    for name, p in module.named_parameters():
        if p._backward_hooks or p._post_accumulate_grad_hooks:
            raise UnsupportedError(
                f"from_torch cannot take the hook on the gradient of {name}. Remove it, and edit "
                ".grad before the optimizer's step."
            )
    # The results that a module keeps, such as its last activations, cannot be copied as they are.
    held = [x for m in module.modules() for x in vars(m).values() if torch.is_tensor(x)]
    model = copy.deepcopy(module, {id(x): x.detach().clone() for x in held if not x.is_leaf}).cpu()
    args = _as_tensors(torch, example if isinstance(example, tuple) else (example,), model)
    rng = generator(rng)
    members, rewind = Members(model, rng), remember(rng)
    whole = members.is_layer(model)
    # A chain of layers is checked as a program too, which is then thrown away.
    parts = {"chain": members.twin(model, "chain")} if whole else members.members(model, "")
    net = Converted(module, parts, rng)
    net.training = model.training
    modes = [(part, part.training) for part in net.modules()]
    with torch.random.fork_rng([]), torch.enable_grad():
        for training in (False, True):
            _record(net.eval(), model, members, args, training)
    rewind()
    for part, training in modes:
        part.training = training
    if whole:
        chain: Module = parts["chain"]
        chain._scope.name = chain._scope.parent = None
        chain._name_members()
        return chain
    texts = dict.fromkeys(map(str, net._programs.values()))
    net.torch_steps = "\n\nin training:\n".join(texts)
    return net


def _as_tensors(torch: Any, args: tuple[Any, ...], model: Any) -> Any:
    """Return copies of the example as PyTorch's tensors. Plain floats take the model's dtype."""
    dtype = next((p.dtype for p in model.parameters()), torch.float32)

    def converted(x: Any) -> Any:
        if isinstance(x, (tuple, dict)) or (isinstance(x, list) and x and torch.is_tensor(x[0])):
            pairs = x.items() if isinstance(x, dict) else enumerate(x)
            parts = {key: converted(part) for key, part in pairs}
            return parts if isinstance(x, dict) else tuple(parts.values())
        if x is None or torch.is_tensor(x):
            return x if x is None else torch.tensor(array_of(x))
        value = np.array(Tensor(x).data)
        return torch.tensor(value, dtype=dtype if value.dtype.kind == "f" else None)

    return converted(args)


def _random_states(model: Any) -> bytes:
    held = reachable([[vars(m), type(m).forward] for m in model.modules()]).values()
    own = [random_state(x) for x in held if isinstance(x, GENERATORS)]
    return pickle.dumps([random.getstate(), np.random.get_state(), own])  # noqa: NPY002


def _record(net: Converted, model: Any, members: Members, args: Any, training: bool) -> None:
    """Give the copy its program for one mode, and compare the two on the example."""
    from tinygrad_rl.nn.pytorch.recorder import Recorder, differs

    model.train(training)
    for layer in members.layers:  # ours have their own modes, and these must be comparable
        layer.eval()
    states = _random_states(model)
    first = Recorder(members, net).record(model, args)
    if _random_states(model) != states:
        raise UnsupportedError(
            f"from_torch cannot take {type(model).__name__}: it draws from Python's or NumPy's "
            "generator, and the copy would repeat that one draw. Use torch.rand and torch.where."
        )
    recorder = Recorder(members, net)
    program = net._programs[training] = recorder.record(model, args)
    if str(first) != str(program):
        raise UnsupportedError(
            f"from_torch cannot take {type(model).__name__}: two calls on the example took "
            "different steps. Pass any state that it keeps in as an input, and return the new one."
        )
    example = replaced(program.inputs, TorchValue, recorder.values.__getitem__)
    expected = replaced(program.output, TorchValue, recorder.values.__getitem__)
    with no_grad(), np.errstate(all="ignore"):
        found = program.run(net, example, recorder.drawn)
    for ours, theirs in zip(trees.flatten(found), trees.flatten(expected), strict=True):
        if isinstance(theirs, np.ndarray) and differs(ours, theirs):
            raise UnsupportedError(
                f"The copy of {type(model).__name__} agrees with it step by step, but rounding "
                "adds up to another output on the example. Convert model.double() instead."
            )
