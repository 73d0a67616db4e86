// Strings only ever enter the page as text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(head, rows) {
  const row = (tag) => (cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("div", { class: "scroll" }, el("table", {}, head && row("th")(head), rows.map(row("td"))));
}

const list = (items) => items.length > 0 && el("ul", {}, items.map((item) => el("li", {}, item)));

// Its content is built when it is first opened.
function fold(attributes, title, content) {
  const node = el("details", attributes, el("summary", {}, title));
  node.addEventListener("toggle", () => node.append(el("div", {}, content())), { once: true });
  return node;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const percent = (share) =>
  share == null ? "-" : `${share < 1 ? Number((100 * share).toPrecision(2)) : Math.round(100 * share)}%`;
