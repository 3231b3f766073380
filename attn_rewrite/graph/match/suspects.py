"""Telling an unmatched softmax that is attention from a classifier's or a router's."""

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.match.contraction import is_product
from attn_rewrite.graph.match.lower import TRANSPARENT
from attn_rewrite.graph.nodes import example_shape, is_tensor, name, reach
from attn_rewrite.graph.site import NoKernelError, RefusedError
from attn_rewrite.shapes.pairwise import is_about_as_large


def scoring_products(softmax: Node) -> list[Node]:
    """The products of activations that `softmax` takes its scores from."""
    behind = reach([softmax], lambda x: x.all_input_nodes if _passes(x, softmax) else ())
    return [x for x in behind if is_product(x) and _as_large(x, softmax) and _of_activations(x)]


def refusal_if_attention(node: Node, error: RefusedError | None) -> RefusedError | None:
    """Why no kernel serves a softmax, or None if it is no attention."""
    ahead = reach([node], lambda x: x.users if _passes(x, node) else ())
    scored, summed = scoring_products(node), any(map(is_product, ahead))
    *batch, rows, columns = 1, *nodes.shape(node)
    if error and (scored or (len(batch) > 1 and (error.code == "graph-break" or rows == columns))):
        return error
    if scored and summed:
        obstacle = next(x for x in ahead[1:] if name(x) not in TRANSPARENT)
        reason = f"the weights pass through {nodes.described(obstacle)}, which is not pointwise"
        return NoKernelError(reason)
    untouched = reach([node], lambda x: x.users if x is node or name(x) in TRANSPARENT else ())
    if scored and len(batch) > 1 and any(x.op == "output" for x in untouched):
        return RefusedError("graph-break", "the weights leave the graph before meeting the values")
    return None


def _as_large(x: Node, softmax: Node) -> bool:
    return not is_tensor(x) or is_about_as_large(example_shape(x), example_shape(softmax))


def _passes(x: Node, softmax: Node) -> bool:
    """A linear layer that changes the shape makes something new."""
    if x is softmax or not is_tensor(x):
        return True
    reshapes = name(x) == "linear" and nodes.shape(x) != nodes.shape(x.all_input_nodes[0])
    near = len(nodes.shape(x)) >= 3 or name(x) in TRANSPARENT
    return near and _as_large(x, softmax) and not (reshapes or is_product(x))


def _of_activations(product: Node) -> bool:
    factors = list(filter(is_tensor, product.all_input_nodes))[-2:]  # after any bias
    return all(len(nodes.shape(x)) >= min(len(nodes.shape(product)), 3) for x in factors)
