"""The step that memory is planned for: a config's samples at their longest, and how a role would cut them up."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

from syncline.config.schema import Config
from syncline.trainer.sharing import WORTHWHILE, Budget

ASSUMED_TOKENS = 256  # of a prompt, and of an offline answer, where `data.max_length` doesn't say


class MicroBatches(NamedTuple):
    """Of one dp rank in a step. Sizes are of the largest, over all its cp ranks."""

    passes: int
    tokens: int
    targets: int
    prefix: int = 0  # the tokens of a prompt that runs apart, and is held meanwhile


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    completion_tokens: int
    group: int  # samples with the same prompt
    bundle: int  # samples that must share a micro-batch
    step_samples: int
    sampled: int  # at a time, by all replicas
    max_length: int  # of a sample, whatever is assumed
    is_cut: bool = False  # by top-k or top-p
    eval_completion_tokens: int = 0  # if an evaluation has a length of its own

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def of_sampler(self) -> "Workload":
        """With an evaluation's completions, if those are the longer."""
        completion = max(self.completion_tokens, min(self.eval_completion_tokens, self.max_length - 1))
        prompt = min(self.prompt_tokens, self.max_length - completion)
        return replace(self, prompt_tokens=prompt, completion_tokens=completion)

    @property
    def step_bundles(self) -> int:
        return -(-self.step_samples // self.bundle)

    def tokens(self, samples: int) -> int:
        """Of so many, packed as a tree."""
        return -(-samples // self.group) * self.prompt_tokens + samples * self.completion_tokens

    def micro_batches(self, dp: int, budget: Budget, at_least: int) -> MicroBatches:
        """What `share_out` comes to, without making a batch that may have millions of tokens."""
        bundles, bundle_tokens = -(-self.step_bundles // dp), self.bundle * self.completion_tokens
        in_group, prompt = min(bundles, max(1, self.group // self.bundle)), self.prompt_tokens
        most = bundles
        if budget.tokens is not None:
            most = bisect_right(range(1, most + 1), budget.tokens, key=lambda n: self.tokens(n * self.bundle))
        most = max(1, min(most, -(-bundles // at_least)))
        repeated = prompt * (-(-in_group // most) - 1)
        is_worthwhile = repeated > (WORTHWHILE - 1) * self.tokens(in_group * self.bundle)
        if is_worthwhile and prompt <= budget.longest_prefix:
            room = budget.behind(prompt) or most * bundle_tokens
            if (pieces := -(-in_group // max(1, min(room // bundle_tokens, -(-bundles // at_least))))) > 1:
                tokens = -(-in_group // pieces) * bundle_tokens
                return MicroBatches(pieces * -(-bundles // in_group), tokens, tokens, prompt)
            most = in_group
        count = max(at_least, -(-bundles // most))
        samples = -(-bundles // count) * self.bundle
        return MicroBatches(count, self.tokens(samples), samples * self.completion_tokens)


def find_workload(config: Config, context_length: int) -> Workload:
    algorithm, longest = config.algorithm, config.data.max_length
    limit = longest or context_length
    if algorithm.is_online:
        completion = min(config.rollout.max_completion_length, max(1, limit - 1))
        prompt = longest - completion if longest else min(ASSUMED_TOKENS, limit - completion)
        sampled = config.batch_size * algorithm.num_generations
        group = 2 if algorithm.name == "online_dpo" else algorithm.num_generations
        step_samples = -(-config.batch_size * group // algorithm.num_minibatches)
        bundle = 2 if algorithm.name == "online_dpo" else 1
        cuts, evaluated = config.rollout.cuts, config.eval.max_completion_length or 0
        return Workload(prompt, completion, group, bundle, step_samples, sampled, limit, cuts, evaluated)
    # A token of an answer costs more than one of a prompt, which has no logits and which a pair shares.
    longest = longest or min(2 * ASSUMED_TOKENS, context_length)
    prompt, group = min(ASSUMED_TOKENS, longest // 2), 1 if algorithm.name in ("sft", "distill") else 2
    # KTO's rows may be pairs, whose sides needn't stay together.
    bundle = 1 if algorithm.name == "kto" else group
    return Workload(prompt, longest - prompt, group, bundle, config.batch_size * group, 0, limit)
