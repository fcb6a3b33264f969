"""The commands that run a model: `generate` and `chat`."""

import argparse
import json
import sys
import time
from typing import Any

import wootz
from wootz.cli import terminal
from wootz.ranks import launch
from wootz.runner.messages import check_text

NEW_TOKENS = 256  # For `generate`, unless the flag or the checkpoint says.

# By the name of a setting of `generate`: its type, its placeholder and its help.
_SAMPLING = {
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "sample among the K likeliest tokens"),
    "top_p": (float, "P", "sample among the likeliest P of all"),
    "min_p": (float, "P", "sample among the tokens that are at least P times as likely as the likeliest"),
    "repetition_penalty": (float, "R", "divide the logits of the prompt's tokens and the new ones by R"),
    "presence_penalty": (float, "X", "take X from the logits of the new tokens"),
    "frequency_penalty": (float, "X", "the same, for each time that a token has come"),
}


def load(args: argparse.Namespace, **options: Any) -> "wootz.Model":
    return wootz.load(
        args.model,
        revision=args.revision,
        device=args.device,
        dtype=args.dtype,
        quantize=args.quantize,
        lossless=args.lossless,
        activations=args.activations,
        **options,
    )


def _load_to_run(args: argparse.Namespace, **options: Any) -> "wootz.Model":
    adapters = {} if args.lora is None else {args.lora: args.lora}
    return load(args, kv_cache=args.kv_cache, batch_invariant=args.batch_invariant, adapters=adapters, **options)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    names = *_SAMPLING, "max_new_tokens", "seed", "draft_tokens", "stop"
    return {name: getattr(args, name) for name in names} | {"adapter": args.lora}


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def _report(model: "wootz.Model", reply: "wootz.Reply", times: list[float]) -> str:
    """`times` has the start, and then when each token came."""
    new, drafts = reply.completion_tokens, model.drafts
    report = f"{reply.prompt_tokens} prompt tokens{f' ({reply.cached_tokens} cached)' * bool(reply.cached_tokens)}"
    report += f" and {new} new on {model.device}"
    if peers := model.network.peers:
        report += f" and {peers.ranks - 1} more"
    if new > 1:
        report += f": first after {times[1] - times[0]:.2f} s, then {(new - 1) / (times[new] - times[1]):.1f} tokens/s"
    if drafts.proposed:
        drafter = "the prediction layer" if model.predictor else "n-grams"
        report += (
            f"; {drafts.accepted} of {drafts.proposed} drafts from {drafter} accepted ({drafts.acceptance_rate:.0%})"
        )
    if reply.finish_reason == "length":
        is_full = reply.prompt_tokens + new == model.max_context
        report += f"; cut off by {'the end of the context' if is_full else '--max-new-tokens'}"
    return report


class _Printer:
    """Of one reply, as it comes."""

    def __init__(self, model: "wootz.Model") -> None:
        self._model, self._times, self.text = model, [time.perf_counter()], ""

    def __call__(self, text: str) -> None:
        self._times.append(time.perf_counter())
        self.text += text
        print(text, end="", flush=True)

    def finish(self, reply: "wootz.Reply") -> None:
        print(flush=True)
        if launch.rank() == 0:
            print(_report(self._model, reply, self._times), file=sys.stderr)


def generate(args: argparse.Namespace) -> None:
    templated = args.system is not None or args.chat_template_kwargs is not None
    if args.raw and templated:
        raise ValueError("--system and --chat-template-kwargs need the chat template, which --raw turns off")
    prompt = terminal.read_prompt() if args.prompt == "-" else args.prompt
    check_text(prompt, "the prompt")
    peers = wootz.Peers(device=args.device, timeout=args.timeout) if launch.is_several() else None
    model, settings = _load_to_run(args, peers=peers, expert_parallel=args.expert_parallel), _settings(args)
    if args.max_new_tokens is None:
        settings["max_new_tokens"] = model.defaults.max_new_tokens or NEW_TOKENS
    as_chat = templated or (model.tokenizer.has_chat_template and not args.raw)
    messages, printer = [*_opening(args), {"role": "user", "content": prompt}], _Printer(model)
    printer.finish(
        model.chat(messages, chat_template_kwargs=args.chat_template_kwargs, on_text=printer, **settings)
        if as_chat
        else model.complete(prompt, on_text=printer, **settings)
    )


def chat(args: argparse.Namespace) -> None:
    if launch.is_several():
        raise ValueError("chat runs in one process: start it without torchrun, or use `wootz generate`")
    model, messages, cache = _load_to_run(args), _opening(args), wootz.PromptCache()
    settings = _settings(args) | {"chat_template_kwargs": args.chat_template_kwargs}
    trial: dict[str, Any] = settings | {"max_new_tokens": min(args.max_new_tokens or 0, 0)}
    model.chat([*messages, {"role": "user", "content": "Hi"}], **trial)  # Refuses bad flags before anyone types.
    for line in terminal.read_messages("/clear starts over, and /exit or Ctrl-D leaves. Ctrl-C interrupts a reply."):
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = _opening(args)
            continue
        asked, printer = [*messages, {"role": "user", "content": line}], _Printer(model)
        with terminal.forgiving():
            printer.finish(model.chat(asked, cache=cache, on_text=printer, **settings))
        if printer.text:
            messages = [*asked, {"role": "assistant", "content": printer.text}]


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def add_weight_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--revision", help="a branch, tag or commit on the hub")
    command.add_argument("--dtype", help="bfloat16, float16 or, on the CPU, float32 (default: the checkpoint's)")
    command.add_argument(
        "--quantize",
        metavar="FORMAT",
        help="quantise 16-bit weights while loading: fp8, fp8-tensor, fp8-block, nvfp4, mxfp4 or int4",
    )
    command.add_argument(
        "--lossless",
        action=argparse.BooleanOptionalAction,
        help="keep bfloat16 weights in about 12 bits, which changes none (default: on Hopper, where it is faster)",
    )
    command.add_argument("--activations", default="auto", help="of quantised layers: auto, 16bit or quantized")


def _add_model_options(command: argparse.ArgumentParser, new_tokens: str) -> None:
    command.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    command.add_argument("--system", metavar="TEXT", help="the system prompt")
    command.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="as in '{\"enable_thinking\": false}'"
    )
    command.add_argument("--stop", action="append", metavar="TEXT", help="end the text before this (may be repeated)")
    add_weight_options(command)
    command.add_argument("--lora", metavar="ADAPTER", help="a PEFT adapter's folder, or its name on the hub")
    command.add_argument("--kv-cache", default="auto", help="fp8, or auto for the dtype of activations")
    command.add_argument(
        "--batch-invariant", action="store_true", help="give the same logits in any batch, and with drafts"
    )
    sampling = command.add_argument_group("sampling", "What is left out comes from the model's generation_config.json.")
    sampling.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(else {new_tokens})")
    for name, (kind, placeholder, meaning) in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=placeholder, help=meaning)
    command.add_argument("--seed", type=int, help="(default: random)")
    command.add_argument(
        "--draft-tokens", type=int, default=0, metavar="K", help="check K guessed tokens in each step (default: 0)"
    )


def add_generate(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser("generate", help="answer or continue one prompt")
    command.set_defaults(run=generate)
    _add_model_options(command, str(NEW_TOKENS))
    # With nargs="?", argparse would refuse a prompt that follows a flag.
    command.add_argument("prompt", default="-", metavar="[prompt]", help="(default: read from stdin)").required = False
    command.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    command.add_argument("--expert-parallel", action="store_true", help="under torchrun, give each rank whole experts")
    command.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="under torchrun, for a late rank (default: 60)"
    )
    return command


def add_chat(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser("chat", help="talk with a model")
    command.set_defaults(run=chat)
    _add_model_options(command, "2,048")
    return command
