"""Which sites cannot be used after all, and which unfused softmaxes deserve a reason."""

import math

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.match.contraction import PRODUCTS
from attn_rewrite.graph.match.lower import TRANSPARENT
from attn_rewrite.graph.nodes import example_shape, is_tensor, name, reach
from attn_rewrite.graph.site import RefusedError, Site


def drop_escaping(sites: dict[Node, Site], effects: Effects) -> dict[Node, RefusedError]:
    """Remove the sites whose scores or weights something else needs: fusing would save nothing."""
    errors: dict[Node, RefusedError] = {}
    while True:
        live = effects.live({output: site.inputs for output, site in sites.items()})
        escaping = [site for site in sites.values() if site.chain & live]
        if not escaping:
            return errors
        for site in escaping:
            del sites[site.output]
            errors |= {term.softmax: _escape(site, live, effects) for term in site.terms}


def _escape(site: Site, live: set[Node], effects: Effects) -> RefusedError:
    kept = max(site.chain & live, key=effects.order.__getitem__)
    what = "weights" if effects.order[kept] >= effects.order[site.softmax] else "scores"
    users = [user for user in kept.users if user in live and user is not site.output]
    if not users:
        return RefusedError("weights-escape", f"the {what} are written into another tensor")
    if "MultiheadAttention" in str(site.softmax.meta.get("nn_module_stack")):
        return RefusedError("weights-escape", "the weights are returned; pass need_weights=False")
    if users[0].op == "output":
        return RefusedError("weights-escape", f"the {what} are returned, or outlive a graph break")
    return RefusedError(
        "weights-escape", f"the {what} are also used by {nodes.described(users[0])}"
    )


def refusal_if_attention(node: Node, error: RefusedError | None) -> RefusedError | None:
    """Why an unfused softmax is declined, or None if it is no attention: a classifier, a router."""
    size = math.prod(example_shape(node))

    def as_large(x: Node) -> bool:
        return not is_tensor(x) or 4 * math.prod(example_shape(x)) >= size

    def passes(x: Node) -> bool:  # a linear layer that changes the shape makes something new
        first = x.all_input_nodes[:1]
        reshapes = name(x) == "linear" and nodes.shape(x) != nodes.shape(first[0])
        return x is node or (name(x) not in PRODUCTS and as_large(x) and not reshapes and near(x))

    def near(x: Node) -> bool:
        return not is_tensor(x) or len(nodes.shape(x)) >= 3 or name(x) in TRANSPARENT

    behind = reach([node], lambda x: x.all_input_nodes if passes(x) else ())
    ahead = reach([node], lambda x: x.users if passes(x) else ())
    scored = any(name(x) in PRODUCTS and as_large(x) and _of_activations(x) for x in behind)
    summed = any(name(x) in PRODUCTS for x in ahead)
    *batch, rows, columns = 1, *nodes.shape(node)
    if error and (scored or (len(batch) > 1 and (error.code == "graph-break" or rows == columns))):
        return error
    if scored and summed:
        obstacle = next(x for x in ahead[1:] if name(x) not in TRANSPARENT)
        reason = f"the weights pass through {nodes.described(obstacle)}, which is not pointwise"
        return RefusedError("not-pointwise", reason)
    untouched = reach([node], lambda x: x.users if x is node or name(x) in TRANSPARENT else ())
    if scored and len(batch) > 1 and any(x.op == "output" for x in untouched):
        return RefusedError("graph-break", "the weights leave the graph before meeting the values")
    return None


def _of_activations(product: Node) -> bool:
    return all(
        len(nodes.shape(x)) >= len(nodes.shape(product)) or len(nodes.shape(x)) > 2
        for x in product.all_input_nodes
        if is_tensor(x)
    )
