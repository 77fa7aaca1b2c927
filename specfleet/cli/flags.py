"""The command-line flag of each setting, and a decorator that gives a command its flags."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import structlog
import typer

from specfleet_common.settings import load_settings, setting_paths, unknown_variables
from specfleet_common.telemetry.logs import configure_logging

Flags = dict[str, tuple[str, str]]  # from a setting to its flag and help
Command = Callable[..., None]

# Options that several commands have.
Drafts = Annotated[int, typer.Option(min=0, help="Draft workers to start; 0 for no drafter.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
PlotFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also draw it, to a .png, .svg or .pdf.")
]
PrivateDrafts = Annotated[int, typer.Option(min=0, help="Draft workers of a private fleet.")]

log = structlog.get_logger()

_MODEL_HELP = "A hub name, a folder, a .gguf file, or REPO:TYPE for GGUF on the hub."

SHARED: Flags = {
    "redis_url": ("--redis-url", "The Redis to use, such as redis://localhost:6379."),
    "namespace": ("--namespace", "The prefix of every key."),
    "log_level": ("--log-level", "debug, info, warning or error."),
    "log_format": ("--log-format", "console or json."),
}
TELEMETRY: Flags = {
    "trace_file": ("--trace-file", "Append spans to this file, for `specfleet trace`."),
    "metrics_port": ("--metrics-port", "Serve /metrics here, or on the next free port."),
    "metrics_host": ("--metrics-host", "The address that /metrics is served on."),
}
TARGET_MODEL: Flags = {
    "target.model_name": ("--target-model", _MODEL_HELP),
    "target.revision": ("--target-revision", "A branch, tag or commit on the hub."),
    "target.served_model_name": ("--served-model-name", "The name that clients see."),
    "target.chat_template": ("--chat-template", "A Jinja template, or its file."),
    "target.max_context": ("--max-context", "Serve a shorter context than the model's."),
}
DRAFT_MODEL: Flags = {
    "draft.model_name": ("--draft-model", "auto, none, or the name of a small model or a head."),
    "draft.revision": ("--draft-revision", "A branch, tag or commit on the hub."),
}
ORCHESTRATOR: Flags = {
    **TARGET_MODEL,
    **TELEMETRY,
    "result_ttl_s": ("--result-ttl-s", "How long a finished result is kept."),
    "orchestrator.max_running": ("--max-running", "Requests served at once; others wait."),
    "orchestrator.max_backlog": ("--max-backlog", "Queued requests before new ones are refused."),
    "orchestrator.draft_ahead": ("--draft-ahead", "auto, always or never."),
    "orchestrator.max_tree_nodes": ("--max-tree-nodes", "The largest tree to verify."),
    "orchestrator.max_jump_tokens": ("--max-jump-tokens", "The most tokens in one jump."),
    "orchestrator.lookup": ("--lookup", "true or false: draft from earlier text."),
    "orchestrator.memory_tokens": ("--memory-tokens", "Earlier answers to draft from; 0 is off."),
    "orchestrator.memory_shared": ("--memory-shared", "true: even without a tenant or salt."),
}
CACHE: Flags = {
    "cache_dir": ("--cache-dir", "Where packed weights are kept for the next start."),
    "cache_gb": ("--cache-gb", "The most that they may take; 0 keeps none."),
}


def _worker_flags(role: str, kernels: str) -> Flags:
    return {
        f"{role}.device": (f"--{role}-device", "auto, cpu, cuda or cuda:N."),
        f"{role}.dtype": (f"--{role}-dtype", "auto, float32, bfloat16 or float16."),
        f"{role}.kernel": (f"--{role}-kernel", f"auto, native, {kernels}, onednn or portable."),
        f"{role}.threads": (f"--{role}-threads", "CPU threads for each worker."),
        f"{role}.kv_dtype": (f"--{role}-kv-dtype", "auto, float32 or float16."),
        f"{role}.kv_cache_gb": (f"--{role}-kv-cache-gb", "Memory for each worker's KV cache."),
        f"{role}.kv_cache_fraction": (f"--{role}-kv-cache-fraction", "Or a share of what is free."),
        f"{role}.attention": (f"--{role}-attention", "auto, paged or portable."),
        f"{role}.graph_rows": (f"--{role}-graph-rows", "The widest CUDA graph; 0 for none."),
    }


TARGET: Flags = {
    **TARGET_MODEL,
    **_worker_flags("target", "triton, fp16"),
    "target.quantize": ("--target-quantize", "int8 or int4: quantise a dense model as it loads."),
    "target.lora": ("--target-lora", "A PEFT adapter to merge in: a hub name or a folder."),
    "target.tensor_parallel": ("--tensor-parallel", "Split each target over this many GPUs."),
    "target.same_bits": ("--same-bits", "false: on a GPU, let a batch change the rounding."),
    **DRAFT_MODEL,  # it runs a head
    **CACHE,
    **TELEMETRY,
}
DRAFT: Flags = {
    **DRAFT_MODEL,
    **_worker_flags("draft", "triton, int8, fp16"),
    "draft.quantize": ("--draft-quantize", "auto, none, int8 or int4."),
    "target.model_name": TARGET_MODEL["target.model_name"],
    "target.revision": TARGET_MODEL["target.revision"],
    **CACHE,
    **TELEMETRY,
}
FLEET: Flags = ORCHESTRATOR | TARGET | DRAFT
_HTTP: Flags = {
    "gateway.host": ("--host", "The address that the gateway listens on."),
    "gateway.port": ("--port", "The gateway's port."),
    "gateway.cors_origins": ("--cors-origins", "Origins that a browser may call from, by commas."),
}
GATEWAY: Flags = {
    **_HTTP,
    "gateway.namespaces": ("--namespaces", "Several fleets to serve, chosen by model, by commas."),
    **TELEMETRY,
}
UP: Flags = {
    **FLEET,
    **_HTTP,
    "data_dir": ("--data-dir", "Where the private Redis keeps requests and results."),
}


def with_settings(flags: Flags) -> Callable[[Command], Command]:
    """Replaces a command's first parameter, `settings`, with `--config` and these flags.

    Values stay text here. The settings check them, wherever they came from.
    """
    by_name = {path.replace(".", "_"): (path, *flag) for path, flag in (SHARED | flags).items()}
    config = typer.Option("--config", help="A YAML or JSON file.", rich_help_panel="Settings")
    added = [_parameter("config", Annotated[Path | None, config])]
    for name, (_, flag, text) in by_name.items():
        option = typer.Option(flag, help=text, metavar="VALUE", rich_help_panel="Settings")
        added.append(_parameter(name, Annotated[str | None, option]))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            given = {path: arguments.pop(name) for name, (path, _, _) in by_name.items()}
            settings = load_settings(given, config)
            configure_logging(settings)
            for problem in unknown_variables():
                log.warning(problem)
            command(settings, **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *added]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def given_in(context: typer.Context) -> tuple[dict[str, object], Path | None]:
    """Returns the settings on a command line, and its config file."""
    flags = {path: context.params.get(path.replace(".", "_")) for path in setting_paths()}
    return flags, Path(file) if (file := context.params["config"]) else None


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
