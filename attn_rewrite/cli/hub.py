"""Models from the Hugging Face hub, in their eager attention."""

import torch

from attn_rewrite.cli.console import UsageError, brief
from attn_rewrite.cli.target import Loaded, literal_arguments
from attn_rewrite.report.memory.measure import room

PREFIX = "hf:"


def load(target: str) -> Loaded:
    """`hf:owner/name`, or `hf:owner/name(num_hidden_layers=2)` to change its configuration."""
    try:
        import transformers
    except ImportError:
        raise UsageError("hf: targets need transformers: pip install 'attn-rewrite[hf]'") from None
    name, bracket, rest = target.removeprefix(PREFIX).partition("(")
    _, changes = literal_arguments(bracket + rest) if bracket else ([], {})
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key, value in ({"use_cache": False} | changes).items():
            if key in changes and not hasattr(config, key):
                raise UsageError(f"the configuration of {name} has no {key!r}")
            setattr(config, key, value)
        architecture = next(iter(config.architectures or ()), "")
        kind = getattr(transformers, architecture, transformers.AutoModel)
        config._attn_implementation = "eager"
        with torch.device("meta"):
            empty = kind.from_config(config) if kind is transformers.AutoModel else kind(config)
        # The model and the copy that runs must both fit.
        if 2 * sum(x.nbytes for x in empty.parameters()) > room(torch.device("cpu")):
            return Loaded(empty, notes=["The weights would not fit here, and were not downloaded."])
        return Loaded(kind.from_pretrained(name, config=config, attn_implementation="eager"))
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot load {name}; check its name and the network ({brief(error)})"
        ) from None
