// The search box over modules and tensors, in every layer. It follows page.js in one script.

const MOST_MATCHES = 40;
let searchable;

/** Modules first, then weights and inputs, then activations. */
function everything() {
  const modules = [...moduleElements].flatMap(([node, details]) =>
    data.lists[node.names].filter(Boolean).map((name) => ({ name, kind: "module", show: () => unfold(details, name) })),
  );
  const tensors = data.tensors.flatMap((tensor, index) =>
    data.lists[tensor.names].map((name, member) => {
      const module = data.lists[tensor.modules][member];
      const late = !tensor.source;
      const show = () => {
        unfold(document.querySelector(`.row[data-tensor="${index}"]`), module);
        pick(index);
      };
      return { name: late ? `${name} in ${module || "the model"}` : name, kind: tensor.type, show, late };
    }),
  );
  return [...modules, ...tensors.filter((each) => !each.late), ...tensors.filter((each) => each.late)];
}

function unfold(element, module) {
  chosenLayer = layerOf(module) || chosenLayer;
  for (let each = element; each; each = each.parentElement) if (each.tagName === "DETAILS") each.open = true;
  element.scrollIntoView({ block: "nearest" });
}

/** Every word must occur. One that ends in a number matches only that whole number, so "layers.4" finds no layer 40. */
function matches(text) {
  const words = text.split(/\s+/).filter(Boolean);
  const escaped = words.map((word) => word.replace(/[^\w\s]/g, "\\$&") + (/\.\d+$/.test(word) ? "(?!\\d)" : ""));
  const patterns = escaped.map((word) => new RegExp(word, "i"));
  searchable ??= everything();
  if (!words.length) return null;
  const found = searchable.filter(({ name }) => patterns.every((pattern) => pattern.test(name)));
  const exact = ({ name }) => name.toLowerCase().endsWith(words.at(-1).toLowerCase());
  return [...found.filter(exact), ...found.filter((each) => !exact(each))];
}

byId("search").oninput = () => {
  const found = matches(byId("search").value);
  const buttons = (found ?? [])
    .slice(0, MOST_MATCHES)
    .map(({ name, kind, show }) => html("button", { class: "match", onclick: show }, span("name", name), span("faint", kind)));
  const more = found?.length > MOST_MATCHES ? `${found.length - MOST_MATCHES} more; add a word.` : "";
  const note = found?.length === 0 ? "Nothing matches." : more;
  byId("matches").replaceChildren(...buttons, ...(note ? [html("p", { class: "faint" }, note)] : []));
};
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") byId("matches").querySelector("button")?.click();
};
