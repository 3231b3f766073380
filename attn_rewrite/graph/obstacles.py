"""Naming what keeps a site's scores or weights alive."""

from collections.abc import Sequence

from torch.fx import Node

from attn_rewrite.graph import nodes
from attn_rewrite.graph.effects import Effects
from attn_rewrite.graph.site import RefusedError, Replaced
from attn_rewrite.internals import operators


def escape(site: Replaced, live: set[Node], effects: Effects) -> RefusedError:
    kept = max(site.chain & live or site.chain or [site.output], key=effects.order.__getitem__)
    what = "weights" if effects.order[kept] >= effects.order[site.anchor] else "scores"
    ahead = nodes.reach([kept], lambda x: [y for y in x.users if y in live and _passes(y, site)])
    last, users = next(
        ((x, found) for x in ahead if (found := _readers(x, live, ahead, site))), (kept, [])
    )
    if not users:
        how = "are written into another tensor"
    elif operators.is_hook(users[0].target):
        how = "have a gradient hook"
    elif users[0].op != "output":
        how = f"are also used by {nodes.described(users[0])}"
    elif attribute := last.meta.get(nodes.KEPT_IN):
        how = f"are kept in {attribute}"
    elif "MultiheadAttention" in str(site.anchor.meta.get("nn_module_stack")):
        how = "are returned; pass need_weights=False"
    else:
        how = "are returned, or outlive a graph break"
    return RefusedError("weights-escape", f"the {what} {how}")


def needed_whole(scores: Sequence[Node], live: set[Node]) -> RefusedError:
    """Why `scores` are stored, where no replacement was tried: what reads them from outside."""
    readers = [y for x in scores for y in x.users if y in live and y not in scores]
    calls = [x for x in readers if x.op != "output"]
    if not calls:
        return RefusedError("weights-escape", "the scores are returned, or outlive a graph break")
    reason = f"the scores are needed whole by {nodes.described(calls[0])}"
    return RefusedError("weights-escape", reason)


def _passes(node: Node, site: Replaced) -> bool:
    return node is not site.output and nodes.name(node) in ("alias", "detach", "view", "to")


def _readers(node: Node, live: set[Node], ahead: list[Node], site: Replaced) -> list[Node]:
    return [x for x in node.users if x in live and x is not site.output and x not in ahead]
