"""Words a fix for Trainer and Lightning, which make the loaders, wrap the optimizer and run the loop themselves."""

from stepscope.diagnose.remedies import Autocast, Compile, LoaderOption, OptimizerOption, Remedy, Switch


def fix_under(framework: str | None, remedy: Remedy) -> str:
    """Return the sentence that works where this framework runs the loop."""
    match framework:
        case "Trainer":
            return _under_trainer(remedy)
        case "Lightning":
            return _under_lightning(remedy)
    return remedy.sentence


def _under_trainer(remedy: Remedy) -> str:
    match remedy:
        case LoaderOption(name, value):
            return f"Set dataloader_{name}={value} in TrainingArguments."
        case Switch.PINNED_MEMORY:
            return 'Set dataloader_pin_memory=True and accelerator_config={"non_blocking": True} in TrainingArguments.'
        case OptimizerOption("AdamW", "fused"):
            return 'Set optim="adamw_torch_fused" in TrainingArguments, or pass fused=True to an AdamW that you make.'
        case OptimizerOption():
            return f"{remedy.sentence} If Trainer makes it now, make it yourself and pass optimizers=(optimizer, None)."
        case Autocast(dtype=dtype, has_tf32=has_tf32):
            half, otherwise = "bf16" if dtype == "bfloat16" else "fp16", " or tf32=True" if has_tf32 else ""
            return f"Set {half}=True{otherwise} in TrainingArguments. Check that the results hold up."
        case Compile(mode="reduce-overhead"):
            return 'Set torch_compile_mode="reduce-overhead" in TrainingArguments, or use a larger batch.'
        case Compile(dynamic=None, is_on=True):
            return (
                "Fuse them with torch_compile=True in TrainingArguments, or call a fused operator such as F.rms_norm."
            )
    return remedy.sentence


def _under_lightning(remedy: Remedy) -> str:
    match remedy:
        case OptimizerOption(name="fused"):
            # With float16, a fused optimizer's gradients stay scaled until its step, so no hook can clip them.
            return (
                f"{remedy.sentence} Lightning refuses to clip its gradients in mixed precision: with bf16-mixed, "
                "replace gradient_clip_val by clip_grad_norm_ in on_before_optimizer_step, and with 16-mixed and "
                "clipping, leave it unfused."
            )
        case Switch.PINNED_MEMORY:
            return "Pass pin_memory=True to the DataLoader."
        case Switch.ANOMALY_MODE_OFF:
            return "Remove detect_anomaly=True from the Trainer, or torch.autograd.set_detect_anomaly(True)."
        case Autocast(dtype=dtype, has_tf32=has_tf32):
            precision = "bf16-mixed" if dtype == "bfloat16" else "16-mixed"
            otherwise = ', or call torch.set_float32_matmul_precision("high")' if has_tf32 else ""
            return (
                f'Pass precision="{precision}" to the Trainer{otherwise}. Mixed precision refuses gradient_clip_val '
                "with a fused optimizer. Check that the results hold up."
            )
    return remedy.sentence
