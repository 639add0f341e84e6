// The timeline. It follows page.js in one script.

const ACTION_COLOURS = { F: [213, 62], B: [27, 78], I: [348, 62], W: [148, 48], C: [268, 45], U: [215, 12] }; // hue, saturation
let chosenMicrobatch = null;

function duration(seconds) {
  const [scale, unit] = seconds >= 1 || !seconds ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}
const actionColour = (kind, shade = 0) =>
  `hsl(${ACTION_COLOURS[kind][0]} ${ACTION_COLOURS[kind][1]}% ${56 - 22 * shade}%)`;

function highlight(microbatch) {
  chosenMicrobatch = microbatch;
  for (const box of byId("timeline").querySelectorAll(".action"))
    box.classList.toggle("dim", microbatch !== null && Number(box.dataset.microbatch) !== microbatch);
}

function drawTimeline() {
  const { spans, ends, ranks, seconds, kinds } = data.timeline;
  const [lane, gap, view] = [ranks > 8 ? 14 : 22, 3, byId("timeline")];
  const top = (rank) => rank * (lane + gap);
  byId("lanes").replaceChildren(
    ...range(ranks).map((rank) =>
      html("div", { style: `height:${lane + gap}px;line-height:${lane}px` }, `${data.mesh.pipeline}=${rank}`),
    ),
  );
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth; // stays where it is
  const width = Math.max(view.clientWidth - 2, 200) * 2 ** byId("zoom").value;
  const stages = range(ranks).map((rank) => data.stages.filter((each) => each.rank === rank).map((each) => each.stage));
  const hatch = svg(
    "pattern",
    { id: "idle", width: 5, height: 5, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
    svg("rect", { width: 2, height: 5, fill: "#cfd4dd" }),
  );
  const lanes = range(ranks).map((rank) => svg("rect", { y: top(rank), width, height: lane, fill: "url(#idle)" }));
  function box(rank, start, end, attributes, text) {
    const length = (end - start) * width;
    const place = { x: start * width, y: top(rank), width: length > 3 ? length - 0.7 : length, height: lane };
    return svg("rect", { ...place, ...attributes }, svg("title", {}, `${text}: ${duration((end - start) * seconds)}`));
  }
  const actions = spans.flatMap(([rank, kind, stage, microbatch, start, end]) => {
    const attributes = {
      class: "action",
      "data-microbatch": microbatch,
      fill: actionColour(kind, stages[rank].indexOf(stage) / stages[rank].length),
      onclick: () => highlight(microbatch === chosenMicrobatch ? null : microbatch),
    };
    const number = { class: "number", x: ((start + end) * width) / 2, y: top(rank) + lane / 2 + 4 };
    return [
      box(rank, start, end, attributes, `${kinds[kind]} of stage ${stage}, micro-batch ${microbatch}`),
      (end - start) * width > 3 + 7 * String(microbatch).length && svg("text", number, String(microbatch)),
    ];
  });
  const rest = ends.flatMap(([kind, start, end]) =>
    range(ranks).map((rank) => box(rank, start, end, { class: "end", fill: actionColour(kind) }, kinds[kind])),
  );
  const count = Math.max(Math.round(width / 160), 1);
  const ticks = range(count + 1).map((tick) => {
    const anchor = tick === 0 ? "start" : tick === count ? "end" : "middle";
    const attributes = { class: "tick", x: (tick * width) / count, y: top(ranks) + 12, "text-anchor": anchor };
    return svg("text", attributes, duration((tick * seconds) / count));
  });
  view.replaceChildren(svg("svg", { width, height: top(ranks) + 16 }, hatch, lanes, actions, rest, ticks));
  view.scrollLeft = middle * width - view.clientWidth / 2;
  highlight(chosenMicrobatch);
  const used = Object.keys(kinds).filter(
    (kind) => spans.some((each) => each[1] === kind) || ends.some((each) => each[0] === kind),
  );
  const darker = stages[0].length > 1 ? " A rank's later stages are darker." : "";
  byId("timeline-legend").replaceChildren(
    ...used.map((kind) => key(actionColour(kind), kinds[kind])),
    html("span", {}, span("swatch idle"), "bubble"),
    span("faint", `Numbers are micro-batches; click one to follow it.${darker}`),
  );
}

drawTimeline();
byId("zoom").oninput = window.onresize = drawTimeline;
