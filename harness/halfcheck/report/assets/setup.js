// What was run, and on what.

function environment({ versions, hardware, ranks, seed, workload, notes }) {
  const facts = [hardware, counted(ranks, "rank"), `seed ${seed}`, ...(workload ? [`workload ${workload}`] : [])];
  return [
    el("p", { class: "dim" }, [...Object.entries(versions).map((pair) => pair.join(" ")), ...facts].join(" · ")),
    list(notes),
  ];
}

function shown(value) {
  if (value == null || value.length === 0) return "-";
  if (Array.isArray(value)) return value.join(", ");
  if (typeof value !== "object") return String(value);
  return Object.entries(value).map(([key, item]) => `${key}: ${shown(item)}`).join("; ");
}

function declarations(strategies) {
  const all = Object.values(strategies);
  const total = (count) => all.reduce((sum, each) => sum + count(each), 0);
  const counts = [
    counted(new Set(all.flatMap((each) => each.shims)).size, "CPU shim"),
    counted(total((each) => each.notes.length), "note"),
    `${counted(total((each) => Object.values(each.refusals).flat().length), "case")} left out`,
  ];
  return fold({ id: "declared" }, `Declared policies, ${counts.join(", ")}`, () =>
    Object.entries(strategies).map(([name, strategy]) => [el("h3", {}, name), declaration(strategy)]),
  );
}

function declaration({ policies, shims, notes, refusals }) {
  const columns = Object.values(policies);
  const keys = [...new Set(columns.flatMap(Object.keys))];
  const left = Object.entries(refusals).map(([why, cases]) => `Leaves out ${cases.join(", ")}: ${why}`);
  const rows = keys.map((key) => [key, ...columns.map((policy) => shown(policy[key]))]);
  return [
    list([...shims.map((shim) => `CPU shim: ${shim}`), ...notes, ...left]),
    rows.length > 0 && table(["policy", ...Object.keys(policies)], rows),
  ];
}
