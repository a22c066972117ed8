"""TRL's trainers, on a CPU and with nothing of their own added."""

import torch

from tests import tiny

PLAIN = {
    "use_cpu": True,
    "bf16": False,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
}


def trained_on_samples(config, scorers=None, **keys):
    """The trainer, after a run's steps on that run's samples, each as one micro-batch. `keys` are the algorithm's."""
    import datasets
    import trl

    algorithm, optimizer, samples = config.algorithm, config.optimizer, tiny.read_log(config, "samples")

    def logged(name):
        return [sample[name] for sample in samples if sample["step"] == trainer.state.global_step + 1]

    arguments = getattr(trl, f"{algorithm.name.upper()}Config")(
        config.output_dir + "-trl",
        max_steps=config.max_steps,
        max_completion_length=config.rollout.max_completion_length,
        per_device_train_batch_size=config.batch_size * algorithm.num_generations,
        temperature=config.rollout.temperature,
        optim={"sgd": "sgd", "adamw": "adamw_torch"}[optimizer.name],
        learning_rate=optimizer.learning_rate,
        adam_epsilon=optimizer.eps,
        max_grad_norm=optimizer.max_grad_norm or 0,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        **PLAIN,
        **keys,
    )
    rows = datasets.Dataset.from_list([{"prompt": "unused"}] * 18)
    parts = config.model.path, scorers or (lambda **_: logged("reward")), arguments, rows
    if algorithm.name == "grpo":
        fields = {name: name for name in ("prompt_ids", "completion_ids", "logprobs")}
        fields |= {"env_mask": "tool_mask"} if "tool_mask" in samples[0] else {}
        trainer = trl.GRPOTrainer(*parts, rollout_func=lambda *_: {k: logged(v) for k, v in fields.items()})
    else:  # which has no rollout_func
        trainer = trl.RLOOTrainer(*parts)
        trainer._tokenize_prompts = lambda _: (logged("prompt_ids"), None, {})
        trainer._generate_single_turn = lambda *_: logged("completion_ids")
    trainer.train()
    return trainer
