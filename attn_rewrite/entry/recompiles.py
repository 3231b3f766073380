"""Warning when Dynamo's recompile limit sends a fused frame back to eager.

Dynamo calls no backend then. Its log is the only sign.
"""

import logging
import warnings

from attn_rewrite.internals import dynamo
from attn_rewrite.rewriting import UnfusedWarning

_fused: set[str] = set()
_warned: set[str] = set()


def watch_current_frame() -> None:
    if frame := dynamo.current_frame():
        _fused.add(frame)
        logging.getLogger(dynamo.FRAME_LOG).addFilter(_notice)


def _notice(record: logging.LogRecord) -> bool:
    if "hit config" in str(record.msg):
        for frame in [x for x in _fused - _warned if x in record.getMessage()]:
            _warned.add(frame)
            message = (
                f"{frame} has reached torch.compile's recompile limit, so on new inputs its"
                " attention runs unfused. attn_rewrite.fuse(model) has no such limit."
            )
            warnings.warn(message, UnfusedWarning, stacklevel=1)
    return True
