// One case: a line that opens into its evidence.

const MOST_OPEN_LAYERS = 20;

function caseLine(outcome) {
  const wrong = Object.entries(outcome.checks).filter(([, result]) => result === "failed");
  const names = [...wrong.map(([check]) => check), ...Object.keys(outcome.known)];
  const title = [
    el("span", { class: `badge ${outcome.status}` }, outcome.status),
    el("b", {}, outcome.id),
    el("span", { class: "dim" }, outcome.about, names.length > 0 && ` (${names.join(", ")})`),
  ];
  return fold({ class: "case" }, title, () => evidence(outcome));
}

function evidence(outcome) {
  const known = new Map();
  for (const each of outcome.findings.filter((finding) => finding.known.length > 0)) {
    const names = [...new Set(each.known)].join(", ");
    known.set(names, [...(known.get(names) ?? []), each.text]);
  }
  const checks = Object.entries(outcome.checks).map(([check, result]) =>
    result === "passed" ? check : `${check} (${result})`,
  );
  const unjudged = outcome.not_judged;
  return [
    outcome.reason ? el("pre", {}, outcome.reason) : null,
    outcome.findings.map((each) => each.known.length === 0 && el("pre", {}, each.text)),
    (outcome.warnings ?? []).map((each) => el("pre", {}, `Warning: ${each.text}`)),
    [...known].map(([names, [first, ...rest]]) => [
      el("pre", {}, `${first} (known issue ${names})`),
      rest.length > 0 && fold({}, `${counted(rest.length, "more finding")} like it`, () => el("pre", {}, rest.join("\n"))),
    ]),
    outcome.looks_fixed.map((name) => el("p", {}, `Known issue ${name} should show here, and looks fixed.`)),
    plots(outcome),
    el(
      "p",
      {},
      checks.length > 0 && `Checked: ${checks.join(", ")}. `,
      outcome.sensitivity != null && `Would show a gradient factor off by ${percent(outcome.sensitivity)}.`,
      outcome.worst_tensor != null && ` On its worst tensor alone: ${worstTensor(outcome.worst_tensor)}.`,
      outcome.swallowed != null && ` Rounding swallowed ${percent(outcome.swallowed)} of the updates.`,
    ),
    unjudged.length > 0 &&
      fold({}, `Not judged, as noise swallows their gradient: ${counted(unjudged.length, "tensor")}`, () =>
        list(unjudged),
      ),
    (outcome.not_tested ?? []).map((what) => el("p", {}, `Not tested: ${what}`)),
    outcome.notes.map((note) => el("p", {}, `Note: ${note}`)),
    outcome.layers.length > 0 && layerRanges(outcome.layers),
    outcome.command ? el("pre", { class: "command", title: "Reproduces this case" }, outcome.command) : null,
  ];
}

function worstTensor({ name, sensitivity }) {
  return `${percent(sensitivity)}, ${name}`;
}

function layerRanges(layers) {
  const head = ["layer", "flushed to zero: weights", "flushed to zero: outputs", "headroom to overflow"];
  const row = (layer) => [
    layer.name,
    percent(layer.weight_flushed),
    percent(layer.output_flushed),
    layer.headroom_bits == null ? "-" : `${layer.headroom_bits.toFixed(1)} bits`,
  ];
  const title = `fp16 range of the gradients in ${counted(layers.length, "layer")}`;
  const node = fold({}, title, () => table(head, layers.map(row)));
  node.open = layers.length <= MOST_OPEN_LAYERS;
  return node;
}
