// The three plots of a case. Any value can be null, which leaves a gap.

const BOX = { width: 350, height: 150, left: 54, right: 338, top: 10, bottom: 128 };
const MOST_DOTS = 40;

const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function figure(value, digits = 3) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  }
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(digits)));
}

function ticksBetween(low, high, gap) {
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function roundGap(span) {
  const unit = 10 ** Math.floor(Math.log10(span / 4));
  return unit * [1, 2, 5, 10].find((factor) => factor * unit >= span / 4.001);
}

// An axis has ticks, a label for each, and `place`, which turns a value into the units of the ticks.
function linearAxis(values) {
  let [low, high] = [least(values), most(values)];
  const size = Math.abs(high) || 1;
  if (high - low < size * 1e-4) [low, high] = [low - size / 10, high + size / 10];
  const ticks = ticksBetween(low, high, roundGap(high - low));
  return { ticks, place: (value) => value, label: (tick) => figure(tick, 6) };
}

function logAxis(values, base, label) {
  const log = base === 2 ? Math.log2 : Math.log10;
  const powers = values.filter((value) => value > 0).map((value) => log(value));
  let [low, high] = powers.length ? [Math.floor(least(powers)), Math.ceil(most(powers))] : [0, 0];
  if (low === high) [low, high] = [low - 1, high + 1];
  else if (values.some((value) => value <= 0)) low -= 1;
  const ticks = ticksBetween(low, high, Math.ceil((high - low) / 4));
  return { ticks, place: (value) => (value > 0 ? log(value) : ticks[0]), label };
}

function plot({ title, steps, axis, lines, limit, skipped = [] }) {
  const [first, last] = [steps[0], steps.at(-1)];
  const [low, high] = [axis.ticks[0], axis.ticks.at(-1)];
  const x = (step) => BOX.left + (BOX.right - BOX.left) * (last > first ? (step - first) / (last - first) : 0.5);
  const level = (tick) => BOX.bottom - ((BOX.bottom - BOX.top) * (tick - low)) / (high - low);
  const y = (value) => level(axis.place(value));
  const across = (name, height) => svg("path", { class: name, d: `M${BOX.left},${height}H${BOX.right}` });
  const text = (left, top, anchor, words) => svg("text", { x: left, y: top, "text-anchor": anchor }, words);

  function curve({ name, label, values }) {
    const has = (index) => Number.isFinite(values[index]);
    const dots = [];
    let d = "";
    steps.forEach((step, index) => {
      if (!has(index)) return;
      const [cx, cy, over] = [x(step), y(values[index]), values[index] > limit];
      d += `${has(index - 1) ? "L" : "M"}${cx.toFixed(1)},${cy.toFixed(1)}`;
      if (over || steps.length <= MOST_DOTS || !(has(index - 1) || has(index + 1))) {
        const tip = svg("title", {}, `step ${step}, ${label}: ${figure(values[index], 6)}`);
        dots.push(svg("circle", { class: over ? "over" : name, cx, cy, r: name === "fp32" ? 1.5 : 3 }, tip));
      }
    });
    return [svg("path", { class: name, d }), dots];
  }

  const gap = Math.max(1, roundGap((last - first) / 2 || 1));
  const marks = steps.filter((_, index) => skipped[index]);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": `${title} by step` },
    axis.ticks.map((tick) => [
      across("grid", level(tick)),
      text(BOX.left - 8, level(tick) + 4, "end", axis.label(tick)),
    ]),
    steps.filter((step) => step % gap === 0).map((step) => text(x(step), BOX.height - 6, "middle", step)),
    text(BOX.left - 14, BOX.height - 6, "end", "step"),
    limit && across("limit", y(limit)),
    marks.map((step) =>
      svg("path", { class: "skip", d: `M${x(step)},${BOX.top}V${BOX.bottom}` }, svg("title", {}, `step ${step} skipped`)),
    ),
    lines.map(curve),
  );
  const keys = lines.length > 1 ? lines.map(({ name, label }) => [name, `${name === "fp32" ? "╌" : "●"} ${label}`]) : [];
  if (limit) keys.push(["limit", "╌ above 1 is a fault"]);
  if (marks.length) keys.push(["skip", `│ ${marks.length} skipped`]);
  const legend = keys.map(([name, words]) => el("span", { class: name }, words));
  return el("figure", {}, el("figcaption", {}, el("b", {}, title), legend), picture);
}

function plots({ series, precision }) {
  const { loss = [], fp32_loss: fp32 = [], scale = [], skipped = [], budget_used: used = [] } = series;
  const steps = (series.step ?? []).map((step, index) => step ?? index + 1);
  if (!steps.length) return null;
  const finite = (values) => values.filter(Number.isFinite);
  const absent = (title, why) => el("figure", {}, el("figcaption", {}, el("b", {}, title), el("p", {}, why)));
  const line = (label, values, name = "run") => ({ name, label, values });
  const [losses, scales, errors] = [[...loss, ...fp32], scale, used].map(finite);
  const skips = steps.filter((_, index) => skipped[index]);
  return el(
    "div",
    { class: "plots" },
    losses.length
      ? plot({
          title: "Loss",
          steps,
          axis: linearAxis(losses),
          lines: [line(precision, loss), line("fp32", fp32, "fp32")],
        })
      : absent("Loss", "No finite loss was recorded."),
    scales.length
      ? plot({
          title: "Loss scale",
          steps,
          axis: logAxis(scales, 2, (power) => (power >= 0 && power < 20 ? 2 ** power : `2^${power}`)),
          lines: [line("scale", scale)],
          skipped,
        })
      : absent("Loss scale", `No loss scale. Skipped steps: ${skips.join(", ") || "none"}.`),
    errors.length
      ? plot({
          title: "Gradient error / budget",
          steps,
          axis: logAxis([...errors, 1], 10, (power) => figure(10 ** power)),
          lines: [line("error / budget", used)],
          limit: 1,
        })
      : absent("Gradient error / budget", "No finite gradient error was recorded."),
  );
}
