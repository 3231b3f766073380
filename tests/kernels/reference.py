"""Two dense references that share no derivative with the kernels: NumPy float64, and eager.

Each returns a dict of "out", the gradients "q", "k", "v" and "sink", and those of operands under
their numbers.
"""

import numpy as np
import torch

from attn_rewrite.spec.expr import walk
from attn_rewrite.spec.functions import compute

STEP = 1e-30  # f'(x) = Im f(x + i * STEP) / STEP, with no cancellation

NUMPY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": lambda x: np.where(x.real < 0, -x, x),
    "minimum": lambda a, b: np.where(b.real < a.real, b, a),
    "maximum": lambda a, b: np.where(b.real > a.real, b, a),
    "log": np.log,
    "tanh": np.tanh,
    "eq": lambda a, b: a.real == b.real,
    "ne": lambda a, b: a.real != b.real,
    "lt": lambda a, b: a.real < b.real,
    "le": lambda a, b: a.real <= b.real,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "where": np.where,
}


def positions(problem):
    """Each axis's int32 positions, broadcastable against the scores."""
    shape = (*problem.batch, problem.queries, problem.keys)
    return {
        axis: torch.arange(n, dtype=torch.int32).view(n, *[1] * (-axis - 1))
        for axis, n in enumerate(shape, -len(shape))
    }


def repeated(x, batch):
    """K or V with one matrix for each batch position."""
    for axis, n in enumerate(batch):
        x = x.repeat_interleave(n // x.shape[axis], axis)
    return x


def evaluate_eagerly(root, problem, operands, live=None):
    device, values = problem.q.device, {}
    at = {axis: position.to(device) for axis, position in positions(problem).items()}
    for x in walk(root):
        args = [values[arg] for arg in x.args]
        if x.op in ("score", "weight"):
            values[x] = live.to(x.dtype)
        elif x.op in ("axis", "age"):
            values[x] = at[-2] - at[-1] if x.op == "age" else at[x.number]
        elif x.op in ("const", "size"):
            number = problem.sizes[x.number] if x.op == "size" else x.value
            values[x] = torch.tensor(number, dtype=x.dtype, device=device)
        elif x.op == "load":
            values[x] = operands[x.number][tuple(args)].to(x.dtype)
        else:
            values[x] = compute(x, args)
    return values[root]


def eager(problem, grad_out, wanted):
    """PyTorch's dense attention in float32, and its autograd."""
    given = {"q": problem.q, "k": problem.k, "v": problem.v, "sink": problem.sink}
    leaves = {name: x.float() for name, x in given.items() if x is not None}
    leaves |= {n: problem.operands[n] for n in wanted}
    leaves = {name: x.detach().clone().requires_grad_() for name, x in leaves.items()}
    operands = [leaves.get(n, x) for n, x in enumerate(problem.operands)]
    raw = leaves["q"] @ repeated(leaves["k"], problem.batch).mT
    scores = evaluate_eagerly(problem.spec.score, problem, operands, raw)
    if problem.sink is not None:
        scores = torch.cat([scores, leaves["sink"][..., None]], -1)
    softmax = torch._safe_softmax if problem.spec.empty_rows_zero else torch.softmax
    p = softmax(scores, -1)[..., : problem.keys].float()
    weights = evaluate_eagerly(problem.spec.weight, problem, operands, p)
    out = weights @ repeated(leaves["v"], problem.batch)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out.float())
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def _array(x):
    return (x.double() if x.is_floating_point() else x).detach().cpu().numpy()


def _evaluate(root, problem, live, nudged=None):
    """Every node's value, with an imaginary step added to the node `nudged`."""
    at, values = {axis: x.numpy() for axis, x in positions(problem).items()}, {}
    for x in walk(root):
        args = [values[arg] for arg in x.args]
        dtype = _array(torch.zeros((), dtype=x.dtype)).dtype
        if x.op in ("score", "weight"):
            value = live
        elif x.op in ("axis", "age"):
            value = at[-2] - at[-1] if x.op == "age" else at[x.number]
        elif x.op in ("const", "size"):
            value = np.array(problem.sizes[x.number] if x.op == "size" else x.value, dtype)
        elif x.op == "load":
            value = _array(problem.operands[x.number])[tuple(args)]
        elif x.op == "cast" and x.dtype.is_floating_point:
            value = args[0] + 0.0
        elif x.op == "cast":
            value = args[0].real.astype(dtype)
        elif x.op == "round":
            value = _array(torch.from_numpy(args[0]).float().to(getattr(torch, x.value)))
        else:
            value = NUMPY[x.op](*args)
        values[x] = value + 1j * STEP if x is nudged else value
    return values


def _pull_back(root, problem, live, grad, wanted, results):
    """The gradient in `live`. Those of the wanted operands are added to `results`."""
    for leaf in walk(root):
        if leaf.op in ("score", "weight") or (leaf.op == "load" and leaf.number in wanted):
            values = _evaluate(root, problem, live, leaf)
            slope = values[root].imag / STEP
            part = np.where(slope == 0, 0, grad * slope)  # overwriting stops even a NaN
            if leaf.op != "load":
                in_live = part
            elif leaf.args:
                index = tuple(np.broadcast_to(values[arg], part.shape) for arg in leaf.args)
                np.add.at(results[leaf.number], index, part)
            else:
                results[leaf.number] += part.sum()
    return in_live


def _summed(gradient, like):
    pairs = zip(like.shape, gradient.shape, strict=True)
    split = [n for kept, whole in pairs for n in (kept, whole // kept)]
    return gradient.reshape(split).sum(tuple(range(1, len(split), 2)))


@np.errstate(all="ignore")
def numpy_float64(problem, grad_out, wanted):
    spec, q, dout = problem.spec, _array(problem.q), _array(grad_out)
    k, v = (_array(repeated(x, problem.batch)) for x in (problem.k, problem.v))
    raw = q @ k.swapaxes(-1, -2)
    scores = _evaluate(spec.score, problem, raw)[spec.score]
    sink = np.full(q.shape[:-1], -np.inf) if problem.sink is None else _array(problem.sink)
    scores = np.concatenate([scores, sink[..., None]], -1)
    maximum = scores.max(-1, keepdims=True)
    p = np.exp(scores - maximum)
    p /= p.sum(-1, keepdims=True)
    if spec.empty_rows_zero:
        p = np.where(maximum == -np.inf, 0, p)
    p, sunk = p[..., :-1], p[..., -1]
    w = _evaluate(spec.weight, problem, p)[spec.weight]

    results = {n: np.zeros(problem.operands[n].shape) for n in wanted}
    dp = _pull_back(spec.weight, problem, p, dout @ v.swapaxes(-1, -2), wanted, results)
    delta = (p * dp).sum(-1)
    draw = _pull_back(spec.score, problem, raw, p * (dp - delta[..., None]), wanted, results)
    results |= {
        "out": w @ v,
        "q": draw @ k,
        "k": _summed(draw.swapaxes(-1, -2) @ q, problem.k),
        "v": _summed(w.swapaxes(-1, -2) @ dout, problem.v),
    }
    if problem.sink is not None:
        results["sink"] = -sunk * delta
    return {name: torch.from_numpy(x) for name, x in results.items()}
