"""What a model's generation config asks for: penalties, banned tokens, and when to stop.

transformers turns the config into logits processors and stopping criteria, and our loop calls them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria

from ..hf.defaults import standard_defaults

# The loop decodes one sequence with its own cache, and takes its sampling from the caller alone.
_OVERRIDES = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": False,
    "token_healing": False,
    **dict.fromkeys(("cache_implementation", "stop_strings", "max_length", "prompt_lookup_num_tokens")),
}


class Rules(NamedTuple):
    start: list[int]  # the tokens that the answer follows: the prompt, unless that goes to an encoder
    encoded: dict[str, Any]  # the encoder's outputs, as arguments of the model
    processors: Any
    end_tokens: frozenset[int]
    criteria: list[Any]  # the other reasons to stop, apart from the length


def _capture(model: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, **arguments: Any) -> Rules:
    """`model.generate` calls this in place of its loop."""
    ends = [each.eos_token_id.tolist() for each in stopping_criteria if isinstance(each, EosTokenCriteria)]
    return Rules(
        ids[0].tolist(),
        {name: arguments[name] for name in ("encoder_outputs",) if model.config.is_encoder_decoder},
        logits_processor,
        frozenset(token for each in ends for token in each),
        [each for each in stopping_criteria if not isinstance(each, (EosTokenCriteria, MaxLengthCriteria))],
    )


@standard_defaults()
def rules_for(model: Any, tokenizer: Any, prompt: Sequence[int], count: int, options: Mapping[str, Any]) -> Rules:
    """For an answer of at most `count` tokens. `options` are settings that replace the config's."""
    ids, config = torch.tensor([prompt], dtype=torch.int64, device=model.device), model.generation_config
    if config.token_healing:
        ids = model.heal_tokens(ids, tokenizer)
    arguments = {**options, **_OVERRIDES, "max_new_tokens": count, "attention_mask": torch.ones_like(ids)}
    rules = model.generate(ids, custom_generate=_capture, **arguments)
    if strings := config.stop_strings:
        rules.criteria.append(StopStringCriteria(tokenizer, strings))
    return rules
