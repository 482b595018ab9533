"""Random models on a scheduler and a runner, with no tokenizer and no service."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from carpool.generation.scheduler_choice import make_scheduler
from carpool.models.architecture import attention_options
from carpool.plans.sampling import SamplingMetadata
from carpool.runner.builder import RunnerBuilder
from carpool.runner.self_check import SelfCheck
from carpool.scheduler.sequence import Row, Sequence
from carpool.settings import Settings

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def random_model(model_type, dtype, **options):
    config = AutoConfig.for_model(model_type, **options)
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **attention_options(config))
    return model.eval().requires_grad_(False)


def build_runner(model, **settings):
    """A fast path that fails its self-check raises here, where serving would fall back."""
    check = SelfCheck(model, DEVICE, model.dtype, model.config.max_position_embeddings)
    chosen = Settings(native_kernels=False, **settings)  # In the interpreter, they would take over.
    return RunnerBuilder(model, check, chosen, model.config.max_position_embeddings).build()


def generate(runner, items, draw=SamplingMetadata):
    """The new tokens for each (prompt, count)."""
    scheduler = make_scheduler(runner.info, max_length=2**20, reuse_prefixes=True)
    sequences = [Sequence(0, [Row(list(prompt))], len(prompt) + count) for prompt, count in items]
    for sequence in sequences:
        scheduler.add(sequence)
    unfinished = len(sequences)
    while unfinished:
        step = scheduler.schedule()
        ready = [
            sequence
            for sequence, granted in step.num_scheduled_tokens.items()
            if granted == sequence.num_uncomputed_tokens
        ]
        picks = runner.run(step.plan, [draw() for _ in ready])
        scheduler.commit(step)
        for sequence, (pick,) in zip(ready, picks, strict=True):
            scheduler.append_tokens(sequence, [pick.token], [0])
            if sequence.length == sequence.max_length:
                scheduler.remove(sequence)
                unfinished -= 1
    return [
        s.rows[0].tokens[len(prompt) :] for s, (prompt, _) in zip(sequences, items, strict=True)
    ]
