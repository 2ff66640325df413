"""What training on several processes needs of its arguments."""

from typing import Any

from accelerate import DistributedType
from transformers import TrainingArguments

_SHARDING = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
_SHARED_ARGUMENTS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
    "learning_rate",
    "seed",
    "data_seed",
    "eval_strategy",
    "eval_steps",
    "save_strategy",
    "save_steps",
    "load_best_model_at_end",
)


def shared_arguments(args: TrainingArguments) -> dict[str, Any]:
    """Processes that differ in these would take other steps on other rows."""
    return {name: getattr(args, name) for name in _SHARED_ARGUMENTS}


def refuse_sharding(args: TrainingArguments) -> None:
    """Scoring the cache needs the whole head on each process, and gathering needs equal batches."""
    state = args.distributed_state
    is_launched_sharded = state is not None and state.distributed_type in _SHARDING
    if args.fsdp or args.deepspeed_plugin or args.parallelism_config or is_launched_sharded:
        raise ValueError(
            "FSDP, DeepSpeed and tensor or context parallelism are not supported: the loss needs the whole head on "
            "every process. Use plain data parallelism (accelerate launch --multi_gpu), with activation "
            "checkpointing if memory is short."
        )
    has_uneven_batches = not args.accelerator_config.even_batches or args.train_sampling_strategy == "batch_rebalance"
    if args.world_size > 1 and has_uneven_batches:
        raise ValueError(
            "Pairs span all processes, which needs batches of equal size. Leave even_batches on, and choose another "
            "train_sampling_strategy than batch_rebalance."
        )
