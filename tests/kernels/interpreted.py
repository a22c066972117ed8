"""Samples and trains with the Triton kernels on a CPU, in Triton's interpreter, and notes each launch.

    TRITON_INTERPRET=1 python -m tests.kernels.interpreted CASES OUTCOMES

Triton reads that variable as it is imported, so this is a program of its own. Both files are pickles.
"""

import copy
import pickle
import random
import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    InterpreterOptions,
    TensorHandle,
    interpreter_builder,
)

from syncline import kernels
from syncline.models.layers import divergence
from syncline.sampling import Request, Sampling, noise_key
from tests import ranks, stock, tiny
from tests.kernels.launches import Launch, Outcome, name_of
from tests.models.families import as_saved

EXAMPLES = stock.ragged_examples(groups=1, longest=8)
# The longer prompt fills more than one block of keys.
PROMPTS = [random.Random(length).choices(range(3, tiny.VOCAB_SIZE), k=length) for length in (2, 67)]
REQUESTS = [Request(ids, 3, noise_key(index)) for index, ids in enumerate(PROMPTS)]
TEMPERATURE = 0.7


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def bfloat16_arithmetic():
    """The interpreter keeps bfloat16 as 16-bit integers, and would compute with those."""
    dot, binary = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def create_dot(self, left, right, *rest):
        return dot(self, widened(left), widened(right), *rest)

    def binary_op(self, left, right, operation):
        result = binary(self, widened(left), widened(right), operation)
        narrows = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return self.cast_impl(result, tl.bfloat16) if narrows else result

    with mock.patch.multiple(InterpreterBuilder, create_dot=create_dot, binary_op=binary_op):
        yield


def stepped_aside(message, *arguments):
    raise AssertionError(message % arguments)


@contextmanager
def as_on_a_gpu(outcome):
    launch, call = InterpretedFunction.run, InterpretedFunction.__call__
    # Modules whose `tl` this launch has had replaced, which Triton does again at every inner call.
    patched = set()

    def noted_launch(self, *arguments, grid, warmup, **options):
        outcome.launches.add(Launch.of(self.fn, arguments, options))
        outcome.reached.add(name_of(self.fn))
        patched.clear()
        return launch(self, *arguments, grid=grid, warmup=warmup, **options)

    def noted_call(self, *arguments, **options):
        outcome.reached.add(name_of(self.fn))
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(InterpretedFunction, run=noted_launch, __call__=noted_call))
        stack.enter_context(mock.patch.object(kernels, "run_on", lambda device: True))
        stack.enter_context(bfloat16_arithmetic())
        # By default it looks for overflow after each sum, and outside its debug mode drops what it finds.
        stack.enter_context(
            mock.patch.object(interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False))
        )
        stack.enter_context(mock.patch("syncline.rollout.engine._RUNS_AHEAD_ON", ("cpu",)))
        stack.enter_context(mock.patch.object(kernels.logger, "warning", stepped_aside))
        yield


def work(folder, dtype):
    """Completions, gradients, and the tokens of other ways to sample after a step."""
    with ranks.start(folder, f"dtype={dtype}") as run:
        completions = run.generate(REQUESTS, Sampling(TEMPERATURE))
        gradients = copy.deepcopy(run.gradients(EXAMPLES, TEMPERATURE))
        run.step(EXAMPLES[:1], 1e-3)
        run.sync(1)
        later = [
            run.generate([Request(PROMPTS[0], 2, noise_key(2))], sampling)[0]
            for sampling in (Sampling(0.0), Sampling(1.3, top_k=20, top_p=0.8))
        ]
    return completions, gradients, [each.token_ids.tolist() for each in completions + later]


def assert_divergences():
    """Against autograd, on rows of more than one block."""
    raw, theirs = 3 * torch.randn((2, 2, 2100), generator=torch.Generator().manual_seed(0))
    for share, cap in [(0.0, None), (0.3, 4.0), (1.0, None)]:
        ours = raw.requires_grad_() if cap is None else (raw / cap).tanh() * cap
        scaled = torch.stack([ours, theirs]) / TEMPERATURE
        expected = divergence.kls_of(*scaled.log_softmax(-1), share)
        (gradient,) = torch.autograd.grad(divergence.divergence_of(expected, share).sum(), raw)
        logits, totals = (ours.detach(), theirs), scaled.detach().logsumexp(-1)
        kls = divergence.partial_kls(*logits, totals, TEMPERATURE, share)
        by_row = torch.cat([totals, kls[:1], torch.full((1, 2), 1 / TEMPERATURE)])
        found = divergence.divergence_gradient(*logits, by_row, TEMPERATURE, share, cap)
        torch.testing.assert_close((kls, found), (expected.detach(), gradient), rtol=1e-4, atol=1e-5)


def check(folder, dtype, outcome):
    """To the tolerances of tests/gpu/test_models.py."""
    _, _, plain_tokens = work(folder, dtype)
    with as_on_a_gpu(outcome):
        completions, gradients, tokens = work(folder, dtype)
        if dtype == "float32":  # as logits always are
            assert_divergences()
    model = stock.load(folder)
    stock.policy_loss(model, EXAMPLES, TEMPERATURE).backward()
    expected = as_saved(model, lambda parameter: parameter.grad)
    gaps = torch.cat(
        [
            torch.tensor(found.logprobs) - stock.logprobs(model, ids, found.token_ids, TEMPERATURE).detach()
            for ids, found in zip(PROMPTS, completions, strict=True)
        ]
    ).abs()
    if dtype == "float32":
        ranks.assert_shards_match(gradients, expected)
        assert gaps.max() < 2e-4, gaps
        assert tokens == plain_tokens, (tokens, plain_tokens)
    else:
        ranks.assert_shards_match(gradients, expected, tolerance=0.15)
        assert gaps.mean() < 0.05, gaps


def main(cases_file, outcomes_file):
    outcomes = {}
    for name, (folder, dtype) in pickle.loads(Path(cases_file).read_bytes()).items():
        outcome = outcomes[name] = Outcome()
        try:
            check(folder, dtype, outcome)
        except Exception:
            outcome.failure = traceback.format_exc()
    Path(outcomes_file).write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
