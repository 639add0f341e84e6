// Draws the report from its data. Names come from the user's model, so they reach the document only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#7fb2f0", "#f5b26b", "#86d1a0", "#c7a6ee", "#f19bb4", "#7ad3d8", "#dcd66e", "#d0a98c", "#a9b4f5"];
const MOST_RANKS = 1024; // drawn in the picture of the mesh

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const sizeOf = (name) => data.mesh.shape[data.mesh.names.indexOf(name)];
const rankCount = product(data.mesh.shape);
/** A module's name up to its last number, such as "layers.40". */
const layerOf = (module) => module.match(/^.*(?<![^._])\d+(?![^.])/)?.[0] ?? "";

// What the reader has chosen, which stays from one tensor to the next.
let [chosenLayer, chosenRank] = ["", null];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, ...children) => html("span", { class: kind }, ...children);
const key = (colour, text) => html("span", {}, html("span", { class: "swatch", style: `background:${colour}` }), text);

// Modules

const moduleElements = new Map();
const layoutColours = new Map([["replicated", "#d5d9e0"]]);
for (const tensor of [...data.tensors].sort((a, b) => b.weight - a.weight)) {
  if (!layoutColours.has(tensor.kind))
    layoutColours.set(tensor.kind, PALETTE[(layoutColours.size - 1) % PALETTE.length]);
}
const chip = (tensor) =>
  html("span", { class: "chip", style: `background:${layoutColours.get(tensor.kind)}` }, tensor.layout);

/** The elements inside a module by layout: of its weights, or of its activations if it has none. */
function shares(node) {
  const within = (each) => [...each.rows, ...each.children.flatMap(within)];
  const all = within(node).flatMap((row) => row.tensors.map((index) => [data.tensors[index], row.count]));
  const weights = all.filter(([tensor]) => tensor.weight);
  const sizes = new Map();
  for (const [tensor, count] of weights.length ? weights : all) {
    sizes.set(tensor.kind, (sizes.get(tensor.kind) ?? 0) + count * product(tensor.shape));
  }
  const total = [...sizes.values()].reduce((a, b) => a + b, 0);
  return [...sizes].map(([kind, size]) =>
    html("span", { title: kind, style: `flex:${size / total};background:${layoutColours.get(kind)}` }),
  );
}

function rowButtons(row, node) {
  return (row.tensors.length ? row.tensors : [null]).map((index, position) => {
    const tensor = data.tensors[index];
    return html(
      "button",
      { class: "row", "data-tensor": index, onclick: () => tensor && pick(index) },
      span("name", position ? `… ${data.lists[tensor.names][0]}` : row.text),
      row.count !== node.count && span("faint", `in ${row.count} of ${node.count}`),
      tensor && [span("type", tensor.type), chip(tensor)],
      !position && row.remarks && span("remarks", row.remarks),
    );
  });
}

function moduleNode(node, parent) {
  const phases = [...new Set(node.rows.filter((row) => !row.source).map((row) => row.phase))].map((phase) => {
    const rows = node.rows.filter((row) => !row.source && row.phase === phase);
    const moves = rows.filter((row) => row.remarks).length;
    const text = `${phase}: ${rows.length} ${rows.length > 1 ? "ops" : "op"}${moves ? `, ${moves} with reshards` : ""}`;
    return html(
      "details",
      { class: "phase" },
      html("summary", { class: "faint" }, text),
      ...rows.map((row) => rowButtons(row, node)),
    );
  });
  const repeats = node.count / (parent?.count ?? 1);
  const summary = html(
    "summary",
    {},
    span("name", node.name || "(the model)"),
    repeats > 1 && span("count", `×${Number.isInteger(repeats) ? repeats : node.count}`),
    node.ranks !== parent?.ranks && span("faint", node.ranks),
    span("bar", shares(node)),
  );
  const sources = node.rows.filter((row) => row.source).flatMap((row) => rowButtons(row, node));
  const details = html(
    "details",
    { class: "module" },
    summary,
    sources,
    node.children.map((child) => moduleNode(child, node)),
    phases,
  );
  details.open = !parent || (node.count === 1 && node.children.length > 0);
  moduleElements.set(node, details);
  return details;
}

// One tensor on the mesh

function coordinatesOf(rank) {
  const coordinates = {};
  for (const axis of range(data.mesh.shape.length).reverse()) {
    coordinates[data.mesh.names[axis]] = rank % data.mesh.shape[axis];
    rank = Math.floor(rank / data.mesh.shape[axis]);
  }
  return coordinates;
}
const indexAlong = (axes, at) => axes.reduce((index, name) => index * sizeOf(name) + at[name], 0);
const holds = (tensor, at) => !tensor.holders.length || tensor.holders.includes(at[data.mesh.pipeline] ?? 0);
const placeOf = (at) => data.mesh.names.map((name) => `${name}=${at[name]}`).join(", ");
const rankAt = (at) => indexAlong(data.mesh.names, at);

/** Hue follows the last mesh dimension that shards, and lightness the others. */
function shardColour(axes, at) {
  if (!axes.length) return "#b9c1ce";
  const last = axes.at(-1);
  const others = axes.slice(0, -1);
  const depth = others.length ? indexAlong(others, at) / Math.max(product(others.map(sizeOf)) - 1, 1) : 0.4;
  return `hsl(${(210 + (at[last] * 330) / sizeOf(last)) % 360} 62% ${82 - 32 * depth}%)`;
}

const shardingOf = ({ axes }) => (axes.length ? `sharded by ${axes.join("+")}` : "replicated");

function tensorPicture(tensor, splits, axes, chosen) {
  const dims = range(splits.length);
  const ranked = [
    ...dims.filter((dim) => splits[dim].axes.length),
    ...dims.filter((dim) => !splits[dim].axes.length).reverse(),
  ];
  const shown = ranked.slice(0, 2).sort((a, b) => a - b);
  const [down, across] = shown.length === 2 ? shown : [undefined, shown[0]];
  const [width, height, margin] = [290, down === undefined ? 44 : 200, 20];
  const runs = (dim, at, length) =>
    dim === undefined
      ? [[0, length]]
      : splits[dim].parts[indexAlong(splits[dim].axes, at)].runs.map((run) =>
          run.map((end) => (end * length) / tensor.shape[dim]),
        );
  const drawn = shown.flatMap((dim) => splits[dim].axes);
  const shards = range(product(drawn.map(sizeOf))).map((index) => {
    const at = { ...chosen };
    for (const name of [...drawn].reverse())
      [at[name], index] = [index % sizeOf(name), Math.floor(index / sizeOf(name))];
    const boxes = runs(down, at, height).flatMap(([top, bottom]) =>
      runs(across, at, width).map(([left, right]) => `M${left} ${top}H${right}V${bottom}H${left}Z`),
    );
    const held = holds(tensor, chosen) && drawn.every((name) => at[name] === chosen[name]);
    return svg("path", { class: held ? "shard held" : "shard", d: boxes.join(""), fill: shardColour(axes, at) });
  });
  const caption = (dim) =>
    dim === undefined
      ? ""
      : `dim ${dim}: ${tensor.shape[dim]}, ${shardingOf(splits[dim])}`;
  const hidden = ranked
    .slice(2)
    .filter((dim) => splits[dim].axes.length)
    .map(caption);
  const truncated = shown.some((dim) => splits[dim].parts.some((part) => part.more));
  return html(
    "div",
    {},
    svg(
      "svg",
      { width: width + margin + 2, height: height + margin + 2, role: "img", "aria-label": "The tensor's shards" },
      svg("text", { x: margin, y: 12 }, caption(across) || "a single number"),
      svg("text", { transform: `translate(12 ${margin + height}) rotate(-90)` }, caption(down)),
      svg(
        "g",
        { transform: `translate(${margin} ${margin})` },
        svg("rect", { width, height, fill: "#f0f2f5" }),
        shards.sort((a, b) => a.classList.length - b.classList.length),
      ),
    ),
    hidden.length > 0 && html("p", { class: "faint" }, `Not drawn: ${hidden.join("; ")}.`),
    truncated && html("p", { class: "faint" }, "The pattern repeats through the blank part."),
  );
}

/** One panel for each place along the outer mesh dimensions; the longer of the last two runs across. */
function meshPicture(tensor, axes, choose) {
  const { names, shape } = data.mesh;
  const inner = names.filter((name) => name !== data.mesh.pipeline).slice(-2);
  const [across, down] = [...inner].sort((a, b) => sizeOf(b) - sizeOf(a));
  const outer = names.filter((name) => !inner.includes(name));
  const count = Math.min(product(shape), MOST_RANKS);
  const columns = Math.min(sizeOf(across) ?? 1, 32);
  const wraps = Math.ceil((sizeOf(across) ?? 1) / columns);
  const cell = count <= 32 ? 28 : columns > 16 ? 9 : 12;
  const panels = new Map();
  for (const rank of range(count)) {
    const at = coordinatesOf(rank);
    const title = outer.map((name) => `${name}=${at[name]}`).join(", ");
    if (!panels.has(title))
      panels.set(title, html("div", { class: "ranks", style: `--cell:${cell}px;justify-content:start` }));
    const [x, y] = [at[across] ?? 0, at[down] ?? 0];
    const place = `grid-column:${(x % columns) + 1};grid-row:${y * wraps + Math.floor(x / columns) + 1}`;
    const style = `${place};background:${holds(tensor, at) ? shardColour(axes, at) : "#eceef2"}`;
    const label = `Rank ${rank} (${placeOf(at)})`;
    const attributes = { class: "rank", "data-rank": rank, "aria-label": label, title: label, style };
    attributes.onclick = () => choose(rank);
    panels.get(title).append(html("button", attributes, cell > 20 && String(rank)));
  }
  /** Left and right move along the row, and up and down along the column, each on into the next panel. */
  function onkeydown(event) {
    const [name, step] =
      { ArrowLeft: [across, -1], ArrowRight: [across, 1], ArrowUp: [down, -1], ArrowDown: [down, 1] }[event.key] ?? [];
    if (!step || !event.target.dataset.rank) return;
    event.preventDefault();
    const at = coordinatesOf(Number(event.target.dataset.rank));
    const carried = [name, ...[...outer].reverse()].filter(Boolean).some((each) => {
      const moved = at[each] + step;
      at[each] = (moved + sizeOf(each)) % sizeOf(each);
      return at[each] === moved;
    });
    if (carried && rankAt(at) < count) choose(rankAt(at)).focus();
  }
  const oninput = ({ target }) => target.value !== "" && target.checkValidity() && choose(Number(target.value));
  const number = html("input", { id: "rank", type: "number", min: 0, max: rankCount - 1, oninput });
  const directions = [across && `${across} across`, down && `${down} down`].filter(Boolean).join(", ");
  return html(
    "div",
    {},
    html(
      "p",
      { class: "faint spread" },
      `${count < product(shape) ? `The first ${count} ranks` : "Ranks"}${directions && `: ${directions}`}`,
      html("label", {}, "rank ", number),
    ),
    html(
      "div",
      { class: "panels", onkeydown },
      [...panels].map(([title, grid]) => html("div", {}, span("faint", title), grid)),
    ),
  );
}

function holding(tensor, splits, rank) {
  const at = coordinatesOf(rank);
  const who = `Rank ${rank} (${placeOf(at)})`;
  if (!holds(tensor, at)) return [`${who} holds none of it.`];
  const parts = splits.map((split) => split.parts[indexAlong(split.axes, at)]);
  const slices = parts.map(({ runs, more }, dim) => {
    const listed =
      runs
        .slice(0, 3)
        .map((run) => run.join(":"))
        .join(" + ") || "0:0";
    return splits[dim].axes.length ? listed + (runs.length + more > 3 ? " + …" : "") : ":";
  });
  const partial = tensor.partial.length ? `, as one part to be combined over ${tensor.partial.join(" and ")}` : "";
  return [
    `${who} holds `,
    html("code", {}, `[${slices.join(", ")}]`),
    `, of shape [${parts.map((part) => part.length).join(", ")}]${partial}.`,
  ];
}

const sourceLine = ([short, full, code]) => html("span", { title: full }, short, " ", html("code", {}, code));

/** A folded tensor as it is in one of its modules: in the chosen layer, if it is there. */
function inChosenLayer(folded) {
  const modules = data.lists[folded.modules];
  const within = (module) => `${module}.`.startsWith(`${chosenLayer}.`);
  const member = Math.max(modules.findIndex(within), 0);
  const [name, holders] = [folded.names, folded.holders].map((list) => data.lists[list][member]);
  const why = data.lists[data.lists[folded.why][member]];
  return { ...folded, name, holders, why, module: modules[member], modules };
}

/** Shows a tensor: unless `view` says otherwise, in the first view that shards it. */
function pick(index, view) {
  const tensor = inChosenLayer(data.tensors[index]);
  const views = Object.keys(tensor.views);
  view ??= views.find((name) => tensor.views[name].splits.some((split) => data.splits[split].axes.length)) ?? views[0];
  const splits = tensor.views[view].splits.map((split) => data.splits[split]);
  const axes = data.mesh.names.filter((name) => splits.some((split) => split.axes.includes(name)));
  const [picture, held] = [html("div"), html("p", { id: "holding" })];
  const mesh = meshPicture(tensor, axes, (rank) => show((chosenRank = rank)));
  /** Returns the rank's cell, which is the grid's one tab stop. */
  function show(rank) {
    picture.replaceChildren(tensorPicture(tensor, splits, axes, coordinatesOf(rank)));
    held.replaceChildren(...holding(tensor, splits, rank));
    const cells = [...mesh.querySelectorAll(".rank")];
    const own = cells.find((cell) => Number(cell.dataset.rank) === rank);
    for (const cell of cells) {
      cell.classList.toggle("held", cell === own);
      cell.tabIndex = cell === (own ?? cells[0]) ? 0 : -1;
    }
    mesh.querySelector("#rank").value = rank;
    return own;
  }
  function onchange({ target }) {
    chosenLayer = layerOf(target.value);
    pick(index, view);
    byId("layer").focus();
  }
  const layers = html(
    "select",
    { id: "layer", "aria-label": "The layer", onchange },
    tensor.modules.map((module) => html("option", { value: module }, layerOf(module))),
  );
  layers.value = tensor.module;
  const tabs = views.map((name) =>
    html("button", { "aria-pressed": name === view, onclick: () => pick(index, name) }, name),
  );
  const facts = [
    ...Object.entries({ ...tensor.why, ...tensor.views[view].why }),
    ...tensor.reshards.map((text) => ["reshard", text]),
    ["source", tensor.line[0] && sourceLine(tensor.line)],
    ["same in", tensor.alike],
  ];
  byId("tensor").replaceChildren(
    html("h2", {}, tensor.name, !tensor.name.startsWith(tensor.module) && html("small", {}, `in ${tensor.module}`)),
    html(
      "p",
      { class: "tabs" },
      html("code", {}, `${tensor.views[view].type} `, chip({ ...tensor, ...tensor.views[view] })),
      " ",
      views.length > 1 && tabs,
      tensor.modules.length > 1 && layers,
    ),
    html("div", { class: "pictures" }, picture, mesh),
    held,
    html(
      "dl",
      { id: "why" },
      facts.filter(([, text]) => text).flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]),
    ),
  );
  show(chosenRank ?? range(rankCount).find((rank) => holds(tensor, coordinatesOf(rank))));
  for (const row of document.querySelectorAll(".row"))
    row.classList.toggle("chosen", row.dataset.tensor === String(index));
}

// Memory and tables

function drawMemory() {
  const { kinds, meanings, limit, rows } = data.memory;
  const peak = Math.max(...rows.map((row) => row.total));
  // A limit far above the peak would leave nothing to see.
  const scale = limit[0] > 4 * peak ? peak : Math.max(peak, limit[0]);
  byId("memory-limit").append(`${limit[0] <= scale ? "the red line is" : "far below"} the limit of ${limit[1]}`);
  byId("memory-legend").append(...kinds.map((kind, index) => key(PALETTE[index], [kind, meanings[kind]].filter(Boolean).join(": "))));
  for (const row of rows) {
    const parts = row.parts.map(([size, text], index) =>
      html(
        "span",
        { title: `${kinds[index]}: ${text}`, style: `width:${(100 * size) / scale}%;background:${PALETTE[index]}` },
        size > scale / 18 && text,
      ),
    );
    const line = limit[0] <= scale && html("span", { class: "limit", style: `left:${(100 * limit[0]) / scale}%` });
    const name = html("span", { title: row.ranks }, row.name, " ", row.ranks.length < 24 && span("faint", row.ranks));
    byId("memory").append(name, html("div", { class: "stack" }, parts, line), span("figure", row.summary));
  }
}

/** Headings that begin with ">" are of figures, which align right. */
function table(headings, rows) {
  if (!rows.length) return html("p", { class: "faint" }, "None.");
  const kind = (column) => ({ class: headings[column].startsWith(">") ? "figure" : "" });
  const head = html(
    "tr",
    {},
    headings.map((text, column) => html("th", kind(column), text.replace(">", ""))),
  );
  return html(
    "table",
    {},
    head,
    rows.map((row) =>
      html(
        "tr",
        {},
        row.map((cell, column) => html("td", kind(column), cell)),
      ),
    ),
  );
}

document.title = `${data.title} · autopar`;
for (const id of ["title", "subtitle", "dims", "note"]) byId(id).append(data[id]);
for (const [name, figure] of Object.entries(data.figures)) {
  byId("figures").append(html("div", {}, html("dt", {}, name), html("dd", {}, figure)));
}
byId("legend").append(...[...layoutColours].map(([kind, colour]) => key(colour, kind)));
byId("tree").append(moduleNode(data.tree));
const interest = (tensor) => (tensor.weight ? product(tensor.shape) : 0);
if (data.tensors.length)
  pick(data.tensors.reduce((best, each, index) => (interest(each) > interest(data.tensors[best]) ? index : best), 0));
if (data.stages.length > 1) {
  const rows = data.stages.map(({ stage, rank, ranks, modules }) => [`${stage}`, `${rank}`, ranks, modules]);
  byId("stages").append(table(["stage", data.mesh.pipeline, "ranks", "modules that begin on it"], rows));
}
drawMemory();
byId("collectives").append(
  table(
    ["kind", "over", "phase", "module, or bucket", "stages", ">bytes a call", ">calls", ">in all", "source"],
    data.collectives.map(({ call, owner, weights, stages, figures, line }) => {
      const contents = weights.map((text) => html("div", { class: "faint" }, text));
      const cell = weights.length ? html("details", {}, html("summary", {}, owner), contents) : owner;
      return [...call, cell, stages, ...figures, sourceLine(line)];
    }),
  ),
);
byId("runners-up").append(table(["plan", ">step time", ">peak memory", "fits"], data.runnersUp));
