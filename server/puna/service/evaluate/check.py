"""Answers "why does this model misbehave?", from the template and the vocabulary alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from puna.catalog.model import POOLING_NAMES, Model, find_pooling
from puna.chat.templates import TemplateChoice
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, PromptText
from puna.messages.worker import EncodePrompt, Tokenize
from puna.options import Options, merge_options
from puna.pool.worker_client import WorkerClient
from puna.service import Service
from puna.service.inference.load_request import ceiling_of, with_vocabulary
from puna.service.inference.rope_scaling import Rope, ineffective_rope_options, longest_context
from puna.service.inference.templating import BoundTemplate

_SAMPLE = Conversation((
    Message("system", "Be brief."),
    Message("user", "Hi!"),
    Message("assistant", "Hello."),
    Message("user", "Why is the sky blue?"),
))  # fmt: skip
_ROUND_TRIP = "Grüße, 世界! 1234 x_y"
_MARKER = re.compile(r"<\|[^<>|\s]+\|>|<(?:start|end)_of_turn>")

_REWRITE = "write the TEMPLATE that this model was trained with"
_RECONVERT = "use a GGUF that was converted with a current llama.cpp"


@dataclass(frozen=True, slots=True)
class Finding:
    is_fault: bool
    text: str
    instruction: str  # This names the Modelfile line to change, such as "PARAMETER num_ctx".
    fix: str


@dataclass(slots=True)
class CheckReport:
    model: str
    template_source: str
    template_language: str
    template_reason: str
    trained_context: int
    usable_context: int
    stop: list[str]
    end_tokens: dict[str, int] = field(default_factory=dict)
    sample: str = ""
    pooling: str = ""  # It is set for a model that embeds or ranks.
    control_tokens: list[str] = field(default_factory=list)  # These occur in `sample`.
    findings: list[Finding] = field(default_factory=list)


async def check_model(name: str, overrides: Mapping[str, Any], service: Service) -> CheckReport:
    model = await service.catalog.get(name)
    choice = (await service.templating.choices(model)).usual
    options = merge_options(model.recipe.parameters, overrides)
    longest = longest_context(model.header, options)
    asked = max(0, options.num_ctx) or service.settings.context_length or longest
    usable = min(asked, longest or asked)

    async def examine(worker: WorkerClient) -> CheckReport:
        if model.header.is_embedder:
            return await _check_embedder(model, options, usable, worker)
        special = worker.loaded.special
        bound_template = await service.templating.bind(choice.template, model, special)
        ending = sorted(special.ending | model.end_tokens | bound_template.end_tokens)
        report = CheckReport(
            model.name,
            choice.template.origin,
            "Jinja" if choice.template.is_jinja else "Go",
            choice.reason,
            model.header.context_length,
            usable,
            [*options.stop, *bound_template.stops],
            {await worker.detokenize([token]): token for token in ending},
        )
        try:
            report.sample = str((await service.templating.render(bound_template, _SAMPLE)).prompt)
        except TemplateError as error:
            text = f"On a sample chat, {error}"
            report.findings.append(Finding(True, text, "TEMPLATE", _REWRITE))
        report.control_tokens = [text for text in special.control if text in report.sample]
        report.findings += _template_findings(choice, bound_template, report, worker)
        report.findings += await _tokenizer_findings(model, worker)
        report.findings += _parameter_findings(model, options)
        return report

    return await with_vocabulary(model, service.pool, examine)


async def _check_embedder(
    model: Model, options: Options, usable: int, worker: WorkerClient
) -> CheckReport:
    """An embedder has no template and no replies, so the report shows its pooling instead."""
    setup, warnings = find_pooling(model.header)
    report = CheckReport(model.name, "", "", "", model.header.context_length, usable, [])
    report.pooling = POOLING_NAMES[setup.pooling]
    tokens, _ = await worker.call(Tokenize(_ROUND_TRIP, True, False, False))
    report.sample = setup.rerank_template or await worker.detokenize(tokens)
    control = worker.loaded.special.control
    report.control_tokens = [text for text in control if text in report.sample]
    report.findings += [Finding(True, text, "FROM", _RECONVERT) for text in warnings]
    report.findings += await _tokenizer_findings(model, worker)
    report.findings += _parameter_findings(model, options)
    return report


def _template_findings(
    choice: TemplateChoice, bound_template: BoundTemplate, report: CheckReport, worker: WorkerClient
) -> list[Finding]:
    findings = []
    for text in choice.warnings(has_system=True):
        is_fault = text == choice.fallback_warning and not choice.is_base_model
        findings.append(Finding(is_fault, text, "TEMPLATE", _REWRITE))
    if choice.traits.drops_history:
        text = "The template leaves out the assistant's earlier replies."
        findings.append(Finding(False, text, "TEMPLATE", _REWRITE))
    special = worker.loaded.special
    known = special.control | special.added
    markers = dict.fromkeys(_MARKER.findall(report.sample))
    if foreign := [text for text in markers if text not in known]:
        text = f"The template writes {', '.join(foreign)}, which the model has no token for."
        findings.append(Finding(choice.template.origin != "chatml", text, "TEMPLATE", _REWRITE))
    if report.sample and not (bound_template.end_of_turn or report.stop):
        text = "The template closes a turn with no special token, so replies may run on."
        fix = "add a PARAMETER stop with the text that follows a reply"
        findings.append(Finding(not report.end_tokens, text, "PARAMETER stop", fix))
    return findings


async def _tokenizer_findings(model: Model, worker: WorkerClient) -> list[Finding]:
    findings = [Finding(False, repair, "FROM", _RECONVERT) for repair in model.repairs]
    header, key = model.header, "tokenizer.ggml.pre"
    has_pre = header.text(key) or key in dict(model.weights.overrides)
    if header.text("tokenizer.ggml.model") == "gpt2" and not has_pre:
        text = "The GGUF names no pre-tokenizer, so text may be split unlike in training."
        findings.append(Finding(True, text, "FROM", _RECONVERT))
    returned = await worker.detokenize(await worker.call(EncodePrompt(PromptText(_ROUND_TRIP), [])))
    if _ROUND_TRIP not in returned and not header.is_embedder:
        text = f"The tokenizer turns {_ROUND_TRIP!r} into {returned!r}."
        findings.append(Finding(True, text, "FROM", _RECONVERT))
    return findings


def _parameter_findings(model: Model, options: Options) -> list[Finding]:
    longest = longest_context(model.header, options)
    findings = [
        Finding(False, text, "PARAMETER rope_scaling", "remove the option")
        for text in ineffective_rope_options(model.header, options)
    ]
    base, own = options.rope_frequency_base, Rope.of(model.header).base
    if 0 < base < own:
        text = f"rope_frequency_base {base:g} is below the {own:g} of the model's training."
        findings.append(Finding(False, text, "PARAMETER rope_frequency_base", "remove the option"))
    if longest and options.num_ctx > longest:
        text = f"num_ctx {options.num_ctx} is clamped to {ceiling_of(model, longest)}."
        fix = f"set PARAMETER num_ctx {longest}, or stretch it with rope_frequency_scale"
        findings.append(Finding(False, text, "PARAMETER num_ctx", fix))
    return findings
