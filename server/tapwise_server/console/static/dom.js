// Making elements, and updating them in place. Strings only ever become text nodes, so no user's text can be markup.

const handlers = new WeakMap();

const nodes = (children) => children.flat(Infinity).filter((child) => child === 0 || child);

export function fill(node, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) handlers.set(node, { ...handlers.get(node), [name]: (node[name] = value) });
    else if (name === "style")
      node.style.cssText = value; // the content policy forbids the attribute
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.replaceChildren(...nodes(children));
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, ...children);
export const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Gives `node` these children, but keeps those it has, and with them the focus, a selection and a click under way. */
export function update(node, ...children) {
  patchChildren(node, el("div", {}, children));
  return node;
}

/** Elements of different `data-key` are never made into each other. */
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(node, model) {
  const wanted = [...model.childNodes];
  const spare = Map.groupBy(node.childNodes, identity);
  const kept = wanted.map((child) => spare.get(identity(child))?.shift());
  for (const unused of [...spare.values()].flat()) unused.remove();
  wanted.forEach((child, at) => {
    const placed = kept[at] ? patch(kept[at], child) : child;
    if (node.childNodes[at] !== placed) node.insertBefore(placed, node.childNodes[at] ?? null);
  });
}

function patch(node, model) {
  if (node instanceof Text) return node.data === model.data ? node : Object.assign(node, { data: model.data });
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue; // the user opens and closes details
    if (name === "style") node.style.cssText = model.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const name in { ...handlers.get(node), ...handlers.get(model) }) node[name] = model[name];
  handlers.set(node, handlers.get(model));
  patchChildren(node, model);
  return node;
}
