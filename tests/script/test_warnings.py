"""Each warning is given for the script that earns it, with its line, and not for a script that only looks like it."""

import json

import pytest

from halfcheck.judge.checks import TABLE
from halfcheck.report import markdown
from tests.support.loops import ADAM, STEP, known_issue_file, line_of, write_loop
from tests.support.scripts import check_warm

BACKWARD = "loss_of(model, batch).backward()"
PENALTY = "penalty = sum(w.square().sum() for w in weights)"
LANGUAGE = [
    "embed, lstm, head = layers = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 50)",
    "optimizer = torch.optim.AdamW(nn.ModuleList(layers).parameters())",
]
PREDICT = ["tokens = torch.randint(50, (4, 12))", "logits = head(lstm(embed(tokens))[0]).transpose(1, 2)"]
SAME_BATCHES = "batch = torch.randn(8, 9, generator=data), torch.randint(5, (8,), generator=data)"
DDP = [ADAM, "model = parallel(model)"]
CACHED = [
    "with torch.no_grad(): cached = model(batch[0])",
    "F.cross_entropy(cached.requires_grad_(), batch[1]).backward()  # here",
    "for x, slope in zip(batch[0].chunk(2), cached.grad.chunk(2)): (model(x) * slope).sum().backward()",
    STEP,
]
GATHER = [
    "parts = [torch.empty_like(own := model(batch[0])), torch.empty_like(own)]",
    "torch.distributed.all_gather(parts, own.detach())  # here",
    "every = torch.cat([*parts[:RANK], own, *parts[RANK + 1 :]])",
]

# The signature, the body of the loop, and what comes before it.
EARNED = {
    "rows that are rounded beside their offset": (
        "costly_rounding",
        ["x = (batch[0] + 300).bfloat16()  # here", "loss_of(model, (x - 300, batch[1])).backward()", STEP],
        ADAM,
    ),
    "the same under a loss with a kink": (
        "costly_rounding",
        ["x = (batch[0] + 300).bfloat16()  # here", "model(x.float() - 300).abs().mean().backward()", STEP],
        ADAM,
    ),
    "a norm's gains in bf16": (
        "lost_updates",
        ["loss_of(model, batch).backward()", STEP],
        ["model.bfloat16()", f"{ADAM}  # here"],
    ),
    "a used-up generator": (
        "idle_clipping",
        [BACKWARD, "clip(generator, 0.1)  # here", STEP],
        ["optimizer = torch.optim.AdamW(generator := model.parameters())"],
    ),
    "clipping another model": ("idle_clipping", [BACKWARD, "clip(network().parameters(), 0.1)  # here", STEP], ADAM),
    "clipping after the step": (
        "idle_clipping",
        [BACKWARD, "optimizer.step()", "clip(weights, 0.1)  # here", "optimizer.zero_grad()"],
        ADAM,
    ),
    "clipping each micro-batch": (
        "partial_clipping",
        [BACKWARD, "clip(weights, 0.1)  # here", f"if step % 3 == 0: {STEP}"],
        ADAM,
    ),
    "clipping what nobody clears": (
        "clipping_counts_unused",
        [BACKWARD, "clip(weights, 0.1)  # here", STEP],
        "optimizer = torch.optim.AdamW(model[4].parameters())",
    ),
    "a pass that is cleared": ("unused_pass", [f"{BACKWARD}  # here", "optimizer.zero_grad()", BACKWARD, STEP], ADAM),
    "a term through item": (
        "dead_term",
        [PENALTY, "(loss_of(model, batch) + 0.1 * penalty.item()).backward()  # here", STEP],
        ADAM,
    ),
    "a term through data": (
        "dead_term",
        ["(loss_of(model, batch) + 0.1 * weights[0].data.norm()).backward()  # here", STEP],
        ADAM,
    ),
    "a detached term": (
        "dead_term",
        [PENALTY, "(loss_of(model, batch) + penalty.detach()).backward()  # here", STEP],
        ADAM,
    ),
    "a term under no_grad": (
        "dead_term",
        [f"with torch.no_grad(): {PENALTY}", "(loss_of(model, batch) + penalty).backward()  # here", STEP],
        ADAM,
    ),
    "a mean that is taken twice": (
        "odd_weight",
        [
            "(loss_of(model, batch) / 3).backward()  # here",
            "if step % 3: continue",
            "for w in weights: w.grad /= 3",
            STEP,
        ],
        ADAM,
    ),
    **{
        f"a term through {name}": ("dead_term", [f"(loss_of(model, batch) + {term}).backward()  # here", STEP], ADAM)
        for name, term in {
            "an early detach": "0.1 * model(batch[0]).detach().square().mean()",
            "rounding": "(9 * model(batch[0])).round().mean()",
            "argmax": "(model(batch[0]).argmax(1) * batch[0][:, 0]).mean()",
        }.items()
    },
    "evaluation mode": ("evaluation_mode", [BACKWARD, f"{STEP}  # here", "model.eval()"], ADAM),
    "a new optimizer": ("new_optimizer", [f"{ADAM}  # here", BACKWARD, STEP], ""),
    "fp16 without a scaler": ("underflow", ["(1e-5 * half_loss(batch)).backward()  # here", STEP], ADAM),
    "labels that are not shifted": (
        "shifted_targets",
        [*PREDICT, "F.cross_entropy(logits, tokens).backward()  # here", STEP],
        LANGUAGE,
    ),
    "labels that are shifted twice": (
        "shifted_targets",
        [*PREDICT, "F.cross_entropy(logits[..., :-2], tokens[:, 2:]).backward()  # here", STEP],
        LANGUAGE,
    ),
    "logits that are shifted along": (
        "shifted_targets",
        [*PREDICT, "F.cross_entropy(logits[..., 1:], tokens[:, 1:]).backward()  # here", STEP],
        LANGUAGE,
    ),
    "a column against a row": (
        "broadcast_loss",
        ["(model(batch[0])[:, :1] - batch[1]).square().mean().backward()  # here", STEP],
        ADAM,
    ),
    "a ratio against a column of advantages": (
        "broadcast_loss",
        [
            "ratio, advantages = model(batch[0])[:, 0].exp(), batch[0][:, :1]",
            "torch.min(ratio * advantages, ratio.clamp(max=1) * advantages).mean().backward()  # here",
            STEP,
        ],
        ADAM,
    ),
    "a cache that other dropout has filled": ("stale_cache", CACHED, ADAM),
    "2 ranks that gather for their own rows": (
        "gathered_without_gradient",
        [*GATHER, "(own @ every.T).square().mean().backward()", STEP],
        DDP,
    ),
    "a CUDA scaler beside bf16": (
        "needs_gpu",
        ["scaler.scale(loss_of(model, batch)).backward()", STEP],
        [ADAM, "scaler = torch.amp.GradScaler('cuda')  # here"],
    ),
    "2 ranks with the same batches": (
        "same_data",
        [SAME_BATCHES, f"{BACKWARD}  # here", STEP],
        [*DDP, "data = torch.Generator()", "torch.manual_seed(RANK)"],
    ),
    "2 ranks that divide by their count": (
        "odd_weight",
        ["(loss_of(model, batch) / RANKS).backward()  # here", STEP],
        DDP,
    ),
}
UNEARNED = {
    "a few predictions that rounding tips over the kink of their loss": (
        [
            "with torch.no_grad(): exact = model(batch[0])",
            "with torch.autocast('cpu'): rounded = model(batch[0])",
            "targets = exact + 1",
            "targets[0] = exact[0].lerp(rounded[0].detach().float(), 0.01)",
            "F.l1_loss(rounded.float(), targets).backward()",
            STEP,
        ],
        ["model = nn.Linear(9, 16)", "optimizer = torch.optim.AdamW(model.parameters())"],
    ),
    "clipping that only measures": ([BACKWARD, "clip(weights, math.inf)", f"if step % 3 == 0: {STEP}"], ADAM),
    "a first pass that moves the weights": (
        [BACKWARD, "for w in weights: w.data += 1e-3 * w.grad", "optimizer.zero_grad()", BACKWARD, STEP],
        ADAM,
    ),
    "a constant in the loss": (["loss = loss_of(model, batch)", "loss.item()", "(1.5 + loss).backward()", STEP], ADAM),
    "a term of the data alone": (["(loss_of(model, batch) + batch[0].mean()).backward()", STEP], ADAM),
    "a value that is corrected": (
        ["loss = loss_of(model, batch)", "(loss + (2 * loss - loss).detach()).backward()", STEP],
        ADAM,
    ),
    "frozen dropout": ([BACKWARD, STEP], [ADAM, "model[2].eval()"]),
    "a mode that changes nothing": ([BACKWARD, STEP], [ADAM, "model[2].p = 0", "model.eval()"]),
    "a new optimizer without state": (["optimizer = torch.optim.SGD(weights, 0.1)", BACKWARD, STEP], ""),
    "fp16 that needs no scaler": (["half_loss(batch).backward()", STEP], ADAM),
    "the next token": ([*PREDICT, "F.cross_entropy(logits[..., :-1], tokens[:, 1:]).backward()", STEP], LANGUAGE),
    "tokens that are seen from both sides": (
        [*PREDICT, "F.cross_entropy(logits, tokens).backward()", STEP],
        [*LANGUAGE, "lstm = nn.GRU(8, 4, batch_first=True, bidirectional=True)"],
    ),
    "an encoder whose padded rows end beside a target": (
        [
            "tokens, source = torch.randint(50, (4, 12)), torch.randint(50, (4, 12))",
            "memory = embed(source)[:, :8].mean(1, keepdim=True)",
            "logits = head(lstm(embed(tokens))[0] + memory).transpose(1, 2)",
            "F.cross_entropy(logits[..., :-1], tokens[:, 1:].where(torch.arange(11) < 7, -100)).backward()",
            STEP,
        ],
        LANGUAGE,
    ),
    "a cache without dropout": (CACHED, [ADAM, "model[2].p = 0"]),
    "pairs of rows": (
        [
            "scores = model(batch[0])[:, 0]",
            "((scores[:, None] - scores) * (batch[1][:, None] - batch[1])).mean().backward()",
            STEP,
        ],
        ADAM,
    ),
    "2 ranks that gather for one loss": ([*GATHER, "(every @ every.T).square().mean().backward()", STEP], DDP),
    "2 ranks with the same dropout": ([BACKWARD, STEP], DDP),
}


def check(folder, name, script, **options):
    return check_warm(folder, script, world_size=2 if name.startswith("2 ranks") else None, **options)[0]


@pytest.mark.parametrize("name", EARNED)
def test_a_warning_names_its_line_and_is_no_fault(tmp_path, name):
    signature, *parts = EARNED[name]
    script = write_loop(tmp_path, *parts)
    result = check(tmp_path, name, script)
    assert (result.exit_code, [each.signature for each in result.warnings]) == (0, [(signature,)]), result.text
    assert line_of(script) in result.warnings[0].text
    assert "WARNING" in result.text and "stopped there" in result.text


@pytest.mark.parametrize("name", UNEARNED)
def test_a_script_that_only_looks_like_it_gets_none(tmp_path, name):
    result = check(tmp_path, name, write_loop(tmp_path, *UNEARNED[name]), strict=True)
    assert (result.exit_code, result.warnings) == (0, ()), result.text


def test_every_warning_is_earned_by_some_script():
    earned = {each[0] for each in EARNED.values()} | {"backward_differs"}  # test_custom_backward.py has that one
    earned |= {"lost_on_resume", "state_differs"}  # test_optimizer_state.py has those
    assert {name for row in TABLE if row.warns for name in row.signatures} == earned


def test_under_strict_a_warning_fails_unless_a_known_issue_accepts_it(tmp_path):
    script = write_loop(tmp_path, *EARNED["evaluation mode"][1:])
    result = check(tmp_path, "", script, strict=True, report=tmp_path / "report")
    assert (result.exit_code, result.verdict, result.findings) == (1, "failed", ())
    assert "Failed under --strict: 1 warning" in result.text
    (case,) = json.loads((tmp_path / "report" / "report.json").read_text())["cases"]
    assert ([each["signature"] for each in case["warnings"]], "--strict" in case["command"]) == (
        [["evaluation_mode"]],
        True,
    )
    accepted = known_issue_file(tmp_path, "on-purpose", "gradient:evaluation_mode")
    result = check(tmp_path, "", script, strict=True, known_issues=accepted)
    assert (result.exit_code, "ACCEPTED" in result.text, "matched nothing" in result.text) == (0, True, False)


def test_rounding_that_leaves_no_verdict_is_named_in_the_last_line_and_the_summary(tmp_path, capsys):
    before = ["model = nn.Linear(9, 2, bias=False)", "optimizer = torch.optim.AdamW(model.parameters())"]
    body = [
        "offsets = 2000 + 1000 * torch.rand(len(batch[0]), 1)",
        "scores = (model(batch[0]) + offsets).bfloat16().float()",
        "scores.diff().square().mean().backward()",
        STEP,
    ]
    result = check(tmp_path, "", write_loop(tmp_path, body, before), report=tmp_path / "report")
    assert result.verdict == "no verdict", result.text
    verdict = " ".join(result.text.split()).partition("No verdict:")[2]
    assert "lost in the noise of rounding" in verdict and "It has 1 warning." in verdict
    capsys.readouterr()
    markdown.main([str(tmp_path / "report")])
    assert "costly\\_rounding" in capsys.readouterr().out.partition("**Warnings**")[2]
