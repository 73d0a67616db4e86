// Unpacks the report and lays out the page.

const ORDER = ["failed", "known", "skipped", "passed"];
const CELLS = { passed: "ok", known: "known", failed: "FAIL" };
const BATCH = 200; // cases listed at a time

async function unpack() {
  const binary = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function matrix({ columns, rows }, choose) {
  function cell(row, check) {
    const result = row.checks[check];
    if (!result) return "-";
    const button = el("button", { class: result, title: "List these cases" }, CELLS[result]);
    button.addEventListener("click", () => choose({ ...row, check, result }));
    return button;
  }
  const cells = (row) => [
    row.strategy,
    row.precision,
    ...columns.map((check) => cell(row, check)),
    percent(row.sensitivity),
    row.worst_tensor ? el("div", { class: "clipped", title: row.worst_tensor.name }, worstTensor(row.worst_tensor)) : "-",
  ];
  const key =
    "Sensitivity is the smallest wrong gradient factor that the bluntest case would have shown: " +
    "on all tensors, and on the worst one alone.";
  return el(
    "section",
    { id: "matrix" },
    el("h2", {}, "Strategies against checks"),
    table(["strategy", "", ...columns, "sensitivity", "worst tensor"], rows.map(cells)),
    el("p", { class: "dim" }, `Click a cell for its cases. ${key}`),
  );
}

function effect({ id, description, facts }) {
  const rows = Object.entries(facts).map(([label, text]) => [el("dt", {}, label), el("dd", {}, text)]);
  return el("div", { class: "effect" }, el("p", {}, el("b", {}, id, ": "), description), el("dl", {}, rows));
}

const titled = (id, title, items, content) => items.length > 0 && el("section", { id }, el("h2", {}, title), content);

function caseList(outcomes) {
  const entries = [...outcomes]
    .sort((a, b) => ORDER.indexOf(a.status) - ORDER.indexOf(b.status))
    .map((outcome) => {
      const { id, about, reason, known, findings } = outcome;
      const words = [id, about, reason, ...Object.keys(known), ...findings.map((each) => each.text)];
      return { outcome, words: words.join(" ").toLowerCase(), node: null };
    });
  const search = el("input", { type: "search", placeholder: "Filter by name, finding or known issue" });
  const status = el("select", {}, el("option", { value: "" }, "any status"), ORDER.map((each) => el("option", {}, each)));
  [search.ariaLabel, status.ariaLabel] = ["Filter", "Status"];
  const chip = el("button", { id: "chosen", title: "Drop this filter" });
  const count = el("span", { id: "count", class: "dim", role: "status" });
  const lines = el("div", {});
  const more = el("button", { id: "more" });
  let [chosen, found] = [null, []];

  const inCell = ({ strategy, precision, checks }) =>
    strategy === chosen.strategy && precision === chosen.precision && checks[chosen.check] === chosen.result;

  function extend() {
    const next = found.slice(lines.children.length, lines.children.length + BATCH);
    lines.append(...next.map((entry) => (entry.node ??= caseLine(entry.outcome))));
    const rest = found.length - lines.children.length;
    more.hidden = !rest;
    more.textContent = `Show ${Math.min(rest, BATCH)} more`;
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/);
    found = entries.filter(
      ({ outcome, words }) =>
        (!chosen || inCell(outcome)) &&
        (!status.value || outcome.status === status.value) &&
        terms.every((term) => words.includes(term)),
    );
    chip.hidden = !chosen;
    if (chosen) chip.textContent = `${chosen.strategy} ${chosen.precision}: ${chosen.check} ${chosen.result} ×`;
    count.textContent = `${found.length.toLocaleString("en")} of ${counted(entries.length, "case")}`;
    lines.replaceChildren();
    extend();
  }

  function choose(cell) {
    chosen = cell;
    if (cell) search.value = status.value = "";
    filter();
    section.scrollIntoView();
  }

  search.addEventListener("input", filter);
  status.addEventListener("change", filter);
  chip.addEventListener("click", () => choose(null));
  more.addEventListener("click", extend);
  const controls = el("div", { class: "controls" }, search, status, chip, count);
  const section = el("section", {}, el("h2", {}, "Cases, failures first"), controls, lines, more);
  filter();
  if (entries.length) entries[0].node.open = true;
  return { section, choose };
}

const main = document.querySelector("main");
try {
  const report = await unpack();
  const cases = caseList(report.cases);
  main.replaceChildren();
  fill(main, {}, [
    environment(report.environment),
    declarations(report.strategies),
    titled("effects", "Affected by known issues", report.effects, report.effects.map(effect)),
    report.cases.length > 0 && matrix(report.table, cases.choose),
    titled("swallowed", "Lost to rounding", report.swallowed, list(report.swallowed)),
    titled("gaps", "Not tested", report.gaps, list(report.gaps)),
    report.cases.length > 0 && cases.section,
  ]);
} catch (error) {
  main.textContent = `This browser could not show the details (${error}). The same data is in report.json.`;
}
